"""Writes agent traces whose text comes from a corpus, so that no stretch of it is used twice.

A trace has a system prompt, 10 tools, one task, 1 to 25 tool calls with their reasoning and
results, and a final answer. As in real traces, only the tools and the system prompt repeat.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NUM_TOOLS = 10
NUM_KNOWN_TOOLS = 40
MAX_CALLS = 25
VERBS = ("read", "write", "search", "list", "run", "edit", "fetch", "delete")
NOUNS = ("file", "table", "page", "ticket", "job")
PARAMETERS = {
    "query": "string",
    "content": "string",
    "limit": "integer",
    "recursive": "boolean",
    "tags": "array",
}


class Corpus:
    """The text of a JSONL file of `text` rows, handed out from start to end."""

    def __init__(self, path: Path, draw: random.Random) -> None:
        self._documents = (json.loads(line)["text"] for line in path.open(encoding="utf-8"))
        self._path, self._draw, self._rest = path, draw, ""

    def take(self, fewest: int, most: int) -> str:
        """The next `fewest` to `most` characters, less the white space around them."""
        length = self._draw.randint(fewest, most)
        while len(self._rest) < length:
            if (document := next(self._documents, None)) is None:
                raise SystemExit(f"`{self._path}` has too little text; ask for fewer traces")
            self._rest = (self._rest + document).lstrip()
        text, self._rest = self._rest[:length], self._rest[length:].lstrip()
        return text.rstrip()


def make_tool(number: int, corpus: Corpus, draw: random.Random) -> dict[str, Any]:
    properties: dict[str, dict[str, object]] = {}
    for name in draw.sample(list(PARAMETERS), draw.randint(2, 4)):
        properties[name] = {"type": PARAMETERS[name], "description": corpus.take(30, 90)}
        if PARAMETERS[name] == "array":
            properties[name]["items"] = {"type": "string"}
    function = {
        "name": f"{VERBS[number % len(VERBS)]}_{NOUNS[number // len(VERBS)]}",
        "description": corpus.take(80, 240),
        "parameters": {"type": "object", "properties": properties, "required": [*properties][:1]},
    }
    return {"type": "function", "function": function}


def make_call(tool: dict[str, Any], corpus: Corpus, draw: random.Random) -> dict[str, object]:
    def value(kind: str) -> object:
        if kind == "string":
            return corpus.take(10, 160)
        if kind == "array":
            return corpus.take(10, 40).split()
        return draw.randint(1, 500) if kind == "integer" else draw.random() < 0.5

    properties = tool["function"]["parameters"]["properties"]
    arguments = {name: value(schema["type"]) for name, schema in properties.items()}
    function = {"name": tool["function"]["name"], "arguments": arguments}
    return {"type": "function", "function": function}


def traces(path: Path) -> Iterator[dict[str, object]]:
    """Rows of `messages` and `tools`. Each takes about 15 kB of the corpus."""
    draw = random.Random(0)
    corpus = Corpus(path, draw)
    known_tools = [make_tool(number, corpus, draw) for number in range(NUM_KNOWN_TOOLS)]
    system = {"role": "system", "content": corpus.take(400, 400)}

    def reply(content: str) -> dict[str, object]:
        return {"role": "assistant", "reasoning_content": corpus.take(80, 600), "content": content}

    while True:
        tools = draw.sample(known_tools, NUM_TOOLS)
        messages: list[object] = [system, {"role": "user", "content": corpus.take(100, 800)}]
        for _ in range(draw.randint(1, MAX_CALLS)):
            remark = corpus.take(20, 120) if draw.random() < 0.3 else ""
            call = make_call(draw.choice(tools), corpus, draw)
            messages.append({**reply(remark), "tool_calls": [call]})
            messages.append({"role": "tool", "content": corpus.take(40, 1200)})
        messages.append(reply(corpus.take(100, 800)))
        yield {"messages": messages, "tools": tools}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSONL of `text` rows")
    parser.add_argument("output", type=Path)
    parser.add_argument("--traces", type=int, default=3000)
    args = parser.parse_args()
    partial = args.output.with_name(f"{args.output.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        for _, row in zip(range(args.traces), traces(args.corpus), strict=False):
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    partial.rename(args.output)


if __name__ == "__main__":
    main()
