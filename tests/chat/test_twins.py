"""Our masks against those of the templates to which TRL has added generation tags by hand."""

import collections
import itertools
import re

import pytest
from chat import stock_templates as stock
from chat.stock_templates import CHATS, SOURCES, STOCK, tools_of

import trainio

TWINS = {name: SOURCES[f"{name}_training"] for name in STOCK if f"{name}_training" in SOURCES}

# Each kind in docs/migrating.md: who alone trains the text, that text, and in which templates.
DIFFERENCES = {
    "a line break after the stop token": ("twin", r"\n", ""),
    "a second stop token": ("twin", r"\n?<\|eos\|>", "phi"),
    "part of the generation prompt": (
        "twin",
        r"<think>|<\|channel>thought\n",
        "nemotron|gemma4_v10",
    ),
    "the reply's reasoning": (
        "ours",
        r"(<think>\n)?Rrr (hmm|well|plan|again)\n</think>\n*",
        "laguna|qwen3_5_nothink",
    ),
    "what the generation prompt lacks": (
        "ours",
        r"</think>|<\|turn>model\n",
        "deepseekv4|diffusion_gemma",
    ),
    "a token that spans the start": ("ours", r"\n\n", "qwen3_(5_think|6|8|thinking_2507)$"),
}


def differences(pair, name, source):
    """For each chat that `source` and the twin print alike, the stretches that only one trains."""
    template = pair.template(source, accept_omissions=True, special_tokens_in_text="keep")
    for kind, chat in CHATS.items():
        try:
            ours = template.encode(chat, tools=tools_of(kind))
        except trainio.TrainioError:
            continue
        if ours.counts.num_emptied_replies:
            continue
        text = template.render(chat, tools=tools_of(kind))
        form = stock.same_text(pair, TWINS[name], chat, tools_of(kind), text)
        if form is None:
            continue
        twin = pair.apply(TWINS[name], form, tools_of(kind), return_assistant_tokens_mask=True)
        # Where the template lacks the final stop token, we add it.
        if ours.counts.num_appended_stop_tokens:
            del ours.ids[-1], ours.mask[-1]
        assert ours.ids == twin["input_ids"]
        tokens = zip(ours.ids, ours.mask, map(bool, twin["assistant_masks"]), strict=True)
        runs = [
            (flags, pair.ours.decode(token[0] for token in run))
            for flags, run in itertools.groupby(tokens, lambda token: token[1:])
        ]
        stops = tuple(template.describe().stop_tokens)
        yield [
            explain(name, kind, "ours" if flags[0] else "twin", text, before.endswith(stops))
            for (_, before), (flags, text) in itertools.pairwise([(None, ""), *runs])
            if flags[0] != flags[1]
        ]


def explain(name, chat, side, text, follows_stop):
    for kind, (who, pattern, names) in DIFFERENCES.items():
        fits = side == who and re.fullmatch(pattern, text) and re.match(names, name)
        if fits and follows_stop == ("stop token" in kind):
            return kind
    return f"UNEXPLAINED in {name} on {chat}: only {side} trains {text!r}"


@pytest.mark.parametrize("subject", ["the original", "the twin without its tags"])
def test_masks_differ_only_in_the_documented_ways(subject, byte_level):
    """Some twins change the text. Without its tags, each is a template that prints what it does."""
    is_original = subject == "the original"
    sources = {
        name: SOURCES[name] if is_original else stock.without_tags(TWINS[name]) for name in TWINS
    }
    found = {name: list(differences(byte_level, name, sources[name])) for name in TWINS}
    kinds = collections.Counter(kind for chats in found.values() for chat in chats for kind in chat)
    assert not set(kinds) - set(DIFFERENCES), "\n".join(sorted(kinds))
    assert not is_original or set(kinds) == set(DIFFERENCES)
    assert len(TWINS) >= 90
    assert sum(map(len, found.values())) > (1000 if is_original else 1500)
    assert is_original or all(found.values())


@pytest.mark.parametrize("name", [name for name in STOCK if stock.has_tags(name)])
def test_generation_tags_are_honoured_or_their_correction_is_counted(name, byte_level):
    template = byte_level.template(SOURCES[name], accept_omissions=True)
    assert template.describe().mask_method == "generation_tags"
    for kind in ("multi-turn", "non-ascii", "padded", "echoed", "reasoning", "tool-last"):
        chat, tools = CHATS[kind], tools_of(kind)
        if name == "mistral_v2" and tools:
            continue
        theirs = byte_level.apply(SOURCES[name], chat, tools, return_assistant_tokens_mask=True)
        expected = list(map(bool, theirs["assistant_masks"]))
        assert template.encode(chat, tools=tools, as_transformers=True).mask == expected, kind
        encoded = template.encode(chat, tools=tools)
        assert (encoded.mask != expected) == bool(encoded.counts.num_corrected_tags), kind
