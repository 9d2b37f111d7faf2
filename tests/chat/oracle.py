"""The rule for samples, checked against what transformers renders for each prefix of a chat."""

import contextlib
import os
import re

from chat import stock_templates as stock

import support


def renders(pair, source, messages, tools, **options):
    """What transformers renders, for each form of the chat that the template takes."""
    for form in stock.forms_of(messages):
        with contextlib.suppress(TypeError, support.oracle("jinja2").TemplateError):
            yield form, pair.apply(source, form, tools, tokenize=False, **options)


def spans(samples):
    """Each trained stretch, with all the text before it."""
    for sample in samples:
        context = ""
        for text, is_trained in sample.stretches:
            if is_trained:
                yield context, text
            context += text


def without_spaces(text):
    return re.sub(r"\s", "", text)


def check(pair, source, chat, tools, samples, stops):
    """Each reply is trained once, as it is printed when it ends the chat, from the end of the
    generation prompt through one stop token."""
    found, counts = list(spans(samples)), samples[0].counts
    replies = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
    if counts.num_emptied_replies:
        replies = [i for i in replies if chat[i]["content"] or not chat[i].get("tool_calls")]
    assert len(found) == len(replies), f"{len(found)} spans for {len(replies)} replies"
    for i, (context, trained) in zip(replies, found, strict=True):
        stop = next((stop for stop in stops if trained.endswith(stop)), None)
        assert stop or not stops, f"no stop token ends {trained!r}"
        body = trained.removesuffix(stop or "")
        assert not body.rstrip().endswith(tuple(stops)), f"two stop tokens end {trained!r}"
        matches = [
            (form, text)
            for form, text in renders(pair, source, chat[: i + 1], tools)
            # Where the next role's marker stops a reply, the render ends before it.
            if text.startswith(context + trained) or text.rstrip() == (context + body).rstrip()
        ]
        assert matches, f"message {i} is printed differently at the end: {trained!r}"
        form, text = matches[0]
        assert "Rrr" not in text[len(context + body) :], f"{trained!r} ends early"
        if i > 0:
            prompt = pair.apply(source, form[:i], tools, tokenize=False, add_generation_prompt=True)
            check_start(text, prompt, context)


def check_start(text, prompt, context):
    if text.startswith(prompt):
        # A token may hold the prompt's last space together with the start of the reply.
        assert context.rstrip() == prompt.rstrip(), f"{context[-50:]!r} is not {prompt[-50:]!r}"
        return
    # Compare from the last thing said. The context is then as much of the prompt as the text has,
    # but for a marker that the two have begun differently.
    said = list(re.finditer(r"(Uuu|Ttt|Rrr)\s\w*", context))[-1:]
    if said and said[0][0] in prompt:
        start = said[0].start()
        text, context, prompt = text[start:], context[start:], prompt[prompt.rfind(said[0][0]) :]
    shared = os.path.commonprefix([without_spaces(text), without_spaces(prompt)])  # noqa: RUF071
    rest = shared.removeprefix(without_spaces(context))
    assert re.fullmatch(r"([<\[][^>\]]*)?", rest), f"{context[-50:]!r} for {prompt[-50:]!r}"
