import datetime
import functools

import pytest
from chat import stock_templates as stock

import support
import trainio


class Pair:
    """One tokenizer, as trainio and as transformers load it."""

    def __init__(self, folder):
        self.folder = folder
        self.ours = trainio.Tokenizer.load(folder)
        self.theirs = support.oracle("transformers").PreTrainedTokenizerFast.from_pretrained(folder)
        self.template = functools.cache(functools.partial(trainio.ChatTemplate, self.ours))

    def apply(self, source, messages, tools=None, **options):
        return self.theirs.apply_chat_template(messages, tools, chat_template=source, **options)

    def marked(self, source, messages, tools=None, **options):
        """The chat's text with its targets between ⟦ and ⟧."""
        return str(
            self.template(stock.SOURCES.get(source, source), **options).encode(
                messages, tools=tools
            )
        )


@pytest.fixture(autouse=True)
def transformers_today():
    """Sets transformers' clock to trainio's default date."""

    class Clock(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2025, 1, 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support.oracle("transformers.utils.chat_template_utils"), "datetime", Clock)
        yield


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return Pair(stock.byte_level(tmp_path_factory.mktemp("byte_level")))


@pytest.fixture(scope="session")
def sentencepiece_style(tmp_path_factory):
    return Pair(stock.sentencepiece_style(tmp_path_factory.mktemp("sentencepiece_style")))
