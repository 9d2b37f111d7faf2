"""Users' text stays text, no request leaves a page, and a page can be read."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, oracle, write_jsonl

MARKUP = "\"'></title></script></style></svg><img src=x onerror=alert(1)><!--{{7*7}}&amp;"
CODES = "\x1b[2J\x07\r\x7f\x9b\u202e\u2066\u200f\u2028"
HOSTILE = f"{MARKUP}{CODES}\u200b\U000e0041"
RAW = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069]")
FILE_NAME = HOSTILE.replace("/", "").replace("[", "").replace("*", "")


@pytest.fixture(params=["packs", "tokens", "run", "checkpoint"])
def hostile(request, tmp_path, tokenized):
    """Something of each kind, with hostile text in its name and in every place that takes text."""
    path = tmp_path / FILE_NAME
    if request.param == "packs":
        turns = [{"role": role, "content": HOSTILE} for role in ("user", "assistant")]
        rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": turns, HOSTILE: 1}])
        options = {"pack_size": 512, "template_kwargs": {HOSTILE: HOSTILE}}
        trainio.pack([rows], f"{path}.npy", tokenizer=EXAMPLE_TOKENIZER, **options)
        return f"{path}.npy"
    if request.param == "checkpoint":
        tensors = {name: np.ones(2) for name in (HOSTILE, f"{HOSTILE}.a", f"{HOSTILE}.{HOSTILE}")}
        oracle("safetensors.numpy").save_file(tensors, f"{path}.safetensors", {HOSTILE: HOSTILE})
        return f"{path}.safetensors"
    prefix = tokenized(FILE_NAME, [HOSTILE] * 3)
    if request.param == "tokens":
        return prefix
    quoted = "".join(f"\\U{ord(character):08x}" for character in prefix)
    run = tmp_path / f"{FILE_NAME}.toml"
    run.write_text(
        f'kind = "gpt"\npaths = "{quoted}"\nsplit = "1,0,0"\nseq_length = 8\nmicro_batch_size = 2'
    )
    return run


def test_hostile_text_stays_visible_text(view, hostile, tmp_path):
    page = view(hostile)
    assert not RAW.search((tmp_path / "page.html").read_bytes().decode())
    assert page.each("img, [onerror]") == []
    assert len(page.each("script")) == len(page.each("#tree"))
    assert page.each("body > :last-child", "node.tagName") == ["FOOTER"]
    [title] = page.each("h1")
    assert "<img src=x onerror=alert(1)><!--{{77}}&amp;\\u{1b}" in title and "\\u{202e}" in title
    assert "<img src=x onerror=alert(1)>" in page.each("main")[0]


@pytest.mark.parametrize("hostile", ["packs", "tokens"], indirect=True)
def test_hidden_characters_in_samples_are_boxed_and_in_show_escaped(view, hostile):
    page = view(hostile)
    hidden = [character for character in HOSTILE if not character.isprintable()]
    assert page.each(".text kbd")[: len(hidden)] == [f"U+{ord(it):04X}" for it in hidden]
    assert MARKUP in page.each(".text")[0]

    text, report = cli("show", hostile).stdout, cli("show", hostile, "--json").stdout
    assert not RAW.search(text + report)
    assert "\\r\\u{7f}\\u{9b}\\u{202e}\\u{2066}\\u{200f}\\u{2028}" in text
    assert json.dumps(HOSTILE)[1:-1] in json.dumps(json.loads(report))


def test_the_policy_stops_what_escaping_might_miss(browser, packs, tmp_path):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        injected = f"""<img src="{url}/image"><link rel="stylesheet" href="{url}/style">
            <iframe src="{url}/frame"></iframe><script src="{url}/script"></script>
            <script>window.ran = true</script></body>"""
        page = tmp_path / "page.html"
        trainio.write_html(packs, page)
        html = page.read_text().replace("</body>", injected)

        def outcome(html):
            page.write_text(html)
            browser.open(page).evaluate(f"fetch('{url}/fetch').catch(() => 0)")
            return set(asked), browser.evaluate("window.ran")

        try:
            assert outcome(html) == (set(), None)
            everything = {"/image", "/style", "/frame", "/script", "/fetch"}
            assert outcome(html.replace("Content-Security-Policy", "none")) == (everything, True)
        finally:
            server.shutdown()


COLOURS = """(() => {
    let behind = node;
    const paper = () => getComputedStyle(behind).backgroundColor;
    while (paper() == "rgba(0, 0, 0, 0)") behind = behind.parentNode;
    return [getComputedStyle(node).color, paper()];
})()"""


def luminance(colour):
    channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_and_fits_a_narrow_window(view, hostile, scheme):
    page = view(hostile, scheme=scheme, width=400)
    [(_, paper)] = page.each("body", COLOURS)
    assert (luminance(paper) > 0.5) == (scheme == "light")
    for colours in {tuple(pair) for pair in page.each("body :not(input, svg *)", COLOURS)}:
        darker, lighter = sorted(map(luminance, colours))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colours
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_trained_tokens_are_marked_by_more_than_colour(view, packs):
    assert set(view(packs).each("mark", "getComputedStyle(node).borderBottomWidth")) == {"2px"}
