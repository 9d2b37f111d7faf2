"""The limits on input rows, tokenizers and chats."""

import gzip
import json
import struct
import zipfile
from pathlib import Path

import pytest
from limits.capped import TOKENIZE, Cap, accepts, put, refuses, report, tries

from support import EXAMPLE_TOKENIZER, oracle
from support.web import WebServer

PACK = ["pack", "--tokenizer", EXAMPLE_TOKENIZER, "--workers", 1, "--overwrite", "-o", "a.npy"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def compressed(name, start, filler, count, end):
    """`filler` so many times, in gzip members that are compressed only once."""
    num_blocks, rest = divmod(count, 1 << 20)
    block = gzip.compress(filler * (1 << 20))
    return put(name, gzip.compress(start) + block * num_blocks + gzip.compress(filler * rest + end))


@tries("A row of a text format, decompressed")
@pytest.mark.full("tokenize")
def test_the_size_of_a_row():
    def job(num_bytes):
        start, end = b'{"text": "a", "other": "', b'"}'
        num_filled = num_bytes - len(start + end)
        return [*TOKENIZE, compressed("a.jsonl.gz", start, b"a", num_filled, end + b"\n")]

    cap = Cap(megabytes=3000, cpu_seconds=120)
    assert cap.report(job(512 << 20))["num_documents"] == 1
    cap.refuses(job((512 << 20) + 1), "limit of 536,870,912 bytes")
    cap.refuses(job(64 << 30), "limit of 536,870,912 bytes")


@pytest.mark.full("tokenize")
def test_values_that_are_not_wanted_take_no_memory():
    start = b'{"text": "a", "other": ['
    row = compressed("a.jsonl.gz", start, b"0,", 100 << 20, b"0]}\n")
    Cap(megabytes=3000, cpu_seconds=120).accepts([*TOKENIZE, row])


@tries("An Excel sheet")
@pytest.mark.full("tokenize")
def test_the_text_of_a_sheet():
    oracle("openpyxl").Workbook().save("empty.xlsx")

    def job(num_megabytes):
        """Every cell names one shared string of a mebibyte, so the workbook stays small."""
        rows = (f'<row><c t="s"><v>{at}</v></c></row>' for at in [0, *[1] * num_megabytes])
        strings = (f"<si><t>{text}</t></si>" for text in ("text", "word" * (1 << 18)))
        sheet = f"<worksheet><sheetData>{''.join(rows)}</sheetData></worksheet>"
        parts = {
            "xl/worksheets/sheet1.xml": sheet,
            "xl/sharedStrings.xml": f"<sst>{''.join(strings)}</sst>",
        }
        with zipfile.ZipFile("empty.xlsx") as empty, zipfile.ZipFile("a.xlsx", "w") as book:
            for name, content in ({it: empty.read(it) for it in empty.namelist()} | parts).items():
                book.writestr(name, content)
        return "a.xlsx"

    cap = Cap(megabytes=10_000, cpu_seconds=300)
    show = ["show", "--tokenizer", EXAMPLE_TOKENIZER]
    cap.accepts([*show, job(2047)])
    for num_megabytes in (2048, 100_000):
        cap.refuses([*show, job(num_megabytes)], "over 2 GiB of text")


@tries("Lists and objects inside one another")
def test_nesting_in_json():
    def job(depth):
        return [
            *TOKENIZE,
            put("a.jsonl", '{"text": "a", "b": ' + "[" * depth + "]" * depth + "}\n"),
        ]

    accepts(job(127))
    for depth in (128, 10**6):
        refuses(job(depth), "limit of 128 levels")


def test_nesting_in_parquet():
    arrow, parquet = oracle("pyarrow"), oracle("pyarrow.parquet")

    def job(depth):
        column = arrow.array([1])
        for _ in range(depth):
            column = arrow.StructArray.from_arrays([column], ["b"])
        parquet.write_table(arrow.table({"text": ["a"], "b": column}), "a.pq", store_schema=False)
        return [*TOKENIZE, "a.pq"]

    accepts(job(127))
    refuses(job(128), "limit of 128 levels")

    # No writer gets this deep. In Thrift: a version, and a list of 2^18 groups of one child each.
    footer = b"\x15\x02\x19\xfc\x80\x80\x10" + b"\x35\x02\x18\x01b\x15\x02\0" * (1 << 18)
    put("a.pq", b"PAR1" + footer + struct.pack("<I", len(footer)) + b"PAR1")
    for command in (TOKENIZE, ["inspect"]):
        refuses([*command, "a.pq"], "limit of 128 levels")


@tries("The full names of a Parquet file's columns, such as `a.b.c`")
def test_column_names_in_parquet():
    arrow, parquet = oracle("pyarrow"), oracle("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": ["a"], "b" * (1 << 20): [{"c": 1}]}), "a.pq")
    accepts([*TOKENIZE, "a.pq"])

    # In Thrift: a root, a group with a name of 1 MiB, and 129 columns in that group.
    root = b"\x48\x01r\x15\x02\0"
    group = b"\x35\x02\x18\x80\x80\x40" + b"b" * (1 << 20) + b"\x15\x82\x02\0"
    footer = b"\x15\x02\x19\xfc\x83\x01" + root + group + b"\x15\x02\x25\x02\x18\x01c\0" * 129
    put("a.pq", b"PAR1" + footer + struct.pack("<I", len(footer)) + b"PAR1")
    refuses([*TOKENIZE, "a.pq"], "over 128 MiB")


@tries("A table's header")
def test_the_header_of_a_table():
    def job(header, rows="a,b\n"):
        return [*TOKENIZE, put("a.csv", f"text,{header}\n{rows}")]

    # Unnamed columns at the end cost nothing in a row that leaves them out.
    assert report(job("b" + "," * ((1 << 20) - 2), "a,b\n" * 5000))["num_documents"] == 5000
    accepts(job("b" * (64 << 10)))
    for header in ("b" + "," * ((1 << 20) - 1), "b" * ((64 << 10) + 1)):
        refuses(job(header), "limits of 1,048,576 columns and 65,536 bytes")


@tries("The window of zstd")
def test_the_window_of_zstd():
    def job(log):
        row = b'{"text": "a"}\n'
        block = struct.pack("<I", len(row) << 3 | 1)[:3] + row
        return [*TOKENIZE, put("a.zst", b"\x28\xb5\x2f\xfd\0" + bytes([log - 10 << 3]) + block)]

    Cap(megabytes=2500).accepts(job(31))
    refuses(job(32), "too much memory")


@tries("A tokenizer's file", "A tokenizer's ids")
def test_tokenizers():
    def job(largest_id):
        definition = json.loads((EXAMPLE_TOKENIZER / "tokenizer.json").read_text())
        definition["model"]["vocab"]["never"] = largest_id
        put("tokenizer.json", json.dumps(definition))
        return ["tokenize", put("a.txt", "a"), "--tokenizer", "tokenizer.json", "-o", "out"]

    accepts(job((1 << 24) - 1))
    for largest_id in (1 << 24, (1 << 32) - 1):
        refuses(job(largest_id), "the limits are 16777216 ids")
    command = job(1000)
    put("tokenizer.json", "{", size=(512 << 20) + 1)
    refuses(command, "too many for a tokenizer")


EXAMPLE_TEMPLATE = (EXAMPLE_TOKENIZER / "chat_template.jinja").read_text()
COMMENT_BYTES = (1 << 20) - len(EXAMPLE_TEMPLATE) - 4
RECURSION = "{%% macro f(n) %%}{%% if n %%}{{ f(n - 1) }}{%% endif %%}{%% endmacro %%}{{ f(%d) }}"
WRAPPING = (
    "{%% set n = namespace(v=0) %%}{%% for _ in range(%d) %%}{%% set n.v = [n.v] %%}{%% endfor %%}"
)
LOOPS = "{%% for _ in range(%d) %%}{%% for _ in range(1000) %%}{%% endfor %%}{%% endfor %%}"
# What goes before a sound template for a size, a size that is taken, sizes that are not, and why.
TEMPLATES = {
    "source": (lambda n: "{#" + "a" * n + "#}", COMMENT_BYTES, [COMMENT_BYTES + 1], "1 MiB"),
    "tag": (lambda n: "{% set a = [" + "0," * n + "] %}", 1990, [2000, 10**5], "4,000 words"),
    "expression": (lambda n: "{% set a = 0" + "+0" * n + " %}", 190, [201, 1990], "200 levels"),
    "branches": (
        lambda n: "{% if 0 %}" + "{% elif 0 %}" * (n - 1) + "{% endif %}",
        200,
        [201, 50_000],
        "200 levels of `if`",
    ),
    "steps": (LOOPS.__mod__, 10, [1100, 10**5], " steps"),
    "value": (
        lambda n: f"{{% set a = '{'a' * 1024}' * {n} %}}",
        7900,
        [8200, 2**50],
        "bytes in one value",
    ),
    "calls": (RECURSION.__mod__, 100, [1000, 10**9], "1,000 levels"),
    "nesting": (WRAPPING.__mod__, 150, [161, 10**5], "160 levels"),
    "range": ("{%% set a = range(%d) %%}".__mod__, 10**5, [10**5 + 1, 2**60], "100,000 numbers"),
    "integer": ("{%% set a = 2 ** %d %%}".__mod__, 126, [128, 10**9], "128 bits"),
}


@tries("A template's source", "Steps in one render", "One value, or the output")
@tries("Nesting in a render", "`range`", "Integers")
@pytest.mark.parametrize("name", TEMPLATES)
def test_chat_templates(name):
    prefix, taken, refused, cause = TEMPLATES[name]

    def job(size):
        template = put("template.jinja", prefix(size) + EXAMPLE_TEMPLATE)
        rows = put("a.jsonl", json.dumps({"messages": CHAT}))
        return [*PACK, rows, "--pack-size", 64, "--chat-template", template]

    accepts(job(taken))
    for size in refused:
        refuses(job(size), cause)


@pytest.mark.parametrize(
    "prefix",
    [
        "{% for x in '' %}{% endfor %}" * 2500,
        "{% set ns = namespace() %}" * 70
        + "{% for i in range(50000) %}{% set ns.v = i %}{% endfor %}",
    ],
    ids=["loops", "passes"],
)
def test_recording_a_render_for_later_ones_takes_little_memory(prefix):
    rows = put("a.jsonl", json.dumps({"messages": [*CHAT, CHAT[0], *CHAT]}))
    template = put("template.jinja", prefix + EXAMPLE_TEMPLATE)
    job = [*PACK, rows, "--pack-size", 256, "--chat-template", template]
    Cap(megabytes=150).accepts(job)


@pytest.mark.full("pack")
def test_a_long_chat_raises_the_limits_of_a_render_only_to_their_ceilings():
    rows = put(
        "a.jsonl", json.dumps({"messages": [CHAT[0] | {"content": "a " * (17 << 20)}, CHAT[1]]})
    )
    is_long = "{% if messages and messages[0].content | length > 1000000 %}"
    bodies = {
        "{% for a in range(99999) %}" * 2 + "{% endfor %}" * 2: "200,000,000 steps",
        "{% set a = 'a' * 536870913 %}": "536,870,912 bytes",
    }
    for body, cause in bodies.items():
        template = put("template.jinja", is_long + body + "{% endif %}" + EXAMPLE_TEMPLATE)
        job = [*PACK, rows, "--pack-size", 64, "--chat-template", template]
        Cap(megabytes=2000, cpu_seconds=120).refuses(job, cause)


@tries("Tool calls in a message")
def test_tool_calls():
    reply = CHAT[1] | {"tool_calls": [{"name": "f"}] * 65_536}
    rows = put("a.jsonl", json.dumps({"messages": [CHAT[0], reply]}))
    refuses([*PACK, rows, "--pack-size", 64], "more than 65,535 tool calls")


@tries("Further renders of one chat, for the samples of its earlier replies")
def test_the_renders_of_a_chat():
    turn = "m.content + ('!' if loop.last and m.content == 'b' else '') + eos_token"
    template = put("a.jinja", f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}")
    rows = put("a.jsonl", json.dumps({"messages": [CHAT[0], CHAT[1] | {"content": "b"}] * 1100}))
    job = [*PACK, rows, "--chat-template", template, "--pack-size", 1 << 16]
    Cap(cpu_seconds=60).refuses(job, "too long to be rendered again")
    accepts([*job, "--turns", "together"])


@tries("`--pack-size`")
def test_the_size_of_a_pack():
    job = [*PACK, put("a.jsonl", json.dumps({"messages": CHAT})), "--pack-size"]
    accepts([*job, 1 << 26])
    assert Path("a.npy").stat().st_size < 1000
    refuses([*job, (1 << 26) + 1], "must be from 2 to 67108864")


@tries("A file from a web server that serves no ranges")
def test_a_file_that_must_be_held_whole():
    with WebServer() as server:
        server.serves_ranges = False
        script = "trainio.TokenFile('{}')".format
        for size, cause in [(64 << 20, "not a Megatron index"), ((64 << 20) + 1, "no ranges")]:
            server.add("/a.bin", b"")
            refuses(script(server.add("/a.idx", bytes(size))), cause)


def test_a_row_of_very_many_empty_cells_takes_no_room():
    rows = compressed("a.csv.gz", b"id,text\n1,a\n2,b", b",", 9 << 20, b"\n")
    assert Cap(megabytes=200, cpu_seconds=30).report([*TOKENIZE, rows])["num_documents"] == 2


def test_each_lone_surrogate_spoils_only_its_own_row():
    rows = "\ufeffa\n" + "\udc00" * 10**6 + "\nb\n\ud800c\nd\n"
    name = put("a.txt", rows.encode("utf-16-le", "surrogatepass"))
    found = Cap(cpu_seconds=3).report([*TOKENIZE, name, "--on-bad-row", "skip"])
    assert (found["num_documents"], found["num_skipped_rows"]) == (3, 2)
