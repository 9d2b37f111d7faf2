import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, write_jsonl
from support.chromium import Chromium


@pytest.fixture(scope="package")
def browser():
    running = Chromium()
    yield running
    running.close()


@pytest.fixture
def view(browser, tmp_path):
    """Opens the page of a path. It must load with no complaint and ask for nothing but itself."""

    def view(path, *, tokenizer=None, **display):
        page = tmp_path / "page.html"
        trainio.write_html(path, page, tokenizer=tokenizer, overwrite=True)
        browser.open(page, **display).evaluate("new Promise(requestAnimationFrame)")
        requests = [sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")]
        assert requests == [page.resolve().as_uri()]
        assert browser.seen("Log.entryAdded") + browser.seen("Runtime.exceptionThrown") == []
        return browser

    return view


@pytest.fixture
def packs(tmp_path):
    """The example chats, packed."""
    path = tmp_path / "train.parquet"
    trainio.pack([EXAMPLE_CHATS], path, tokenizer=EXAMPLE_TOKENIZER, pack_size=256)
    return path


@pytest.fixture
def tokenized(tmp_path):
    """Makes a token file of texts, and gives its prefix."""

    def tokenized(name, texts, **options):
        rows = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
        report = trainio.tokenize([rows], tmp_path / name, tokenizer=EXAMPLE_TOKENIZER, **options)
        return report["outputs"][0]["prefix"]

    return tokenized
