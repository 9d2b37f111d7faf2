"""The chat templates that the `trl` package ships, tokenizers to suit them, and chats to try."""

import contextlib
import importlib.util
import itertools
import json
import re
from pathlib import Path

import support

FOLDER_OF_TRL = importlib.util.find_spec("trl")
if FOLDER_OF_TRL is None:
    support.missing_oracle("trl is not installed")
SOURCES = {
    path.stem: path.read_text("utf-8")
    for path in sorted(Path(FOLDER_OF_TRL.origin).parent.glob("chat_templates/*.jinja"))
}
STOCK = [name for name in SOURCES if not name.endswith("_training")]
BOS, EOS = "<|bos|>", "<|eos|>"
MARKER = re.compile(
    r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?s>|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|assistant)>|〈\|\w+\|〉"
)
MARKERS = sorted({BOS, EOS}.union(*(MARKER.findall(source) for source in SOURCES.values())))


def has_tags(name):
    return re.search(r"\{%-?\s*generation", SOURCES[name]) is not None


def without_tags(source):
    """The same text and scopes, but no word on what to train."""
    return re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)


def save(tokenizer, folder):
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def byte_level(folder):
    """SmolLM2's tokenizer with every family's markers added."""
    file = support.hub_folder(support.SMOLLM2) / "tokenizer.json"
    return save(support.oracle("tokenizers").Tokenizer.from_file(str(file)), folder)


def sentencepiece_style(folder):
    """A small tokenizer of Llama 2's kind: `▁` for spaces and before text, and byte fallback."""
    library = support.oracle("tokenizers")
    tokenizer = library.Tokenizer(library.models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = library.trainers.BpeTrainer(vocab_size=500, show_progress=False)
    tokenizer.train_from_iterator([json.dumps(CHATS)], trainer)
    model = json.loads(tokenizer.to_str())
    vocabulary = model["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    tokenizer = library.Tokenizer.from_str(json.dumps(model))
    steps = library.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()]
    )
    return save(tokenizer, folder)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(number, arguments):
    function = {"name": "get_weather", "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, content):
    identity = {"name": "get_weather", "tool_call_id": f"call0000{number}"}
    return {"role": "tool", "content": content, **identity}


PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "The city's <name>"},
        "days": {"type": "array", "items": {"type": "number"}, "description": "Which"},
        "unit": {"type": "string", "enum": ["°C", "°F"], "description": "Scale"},
    },
    "required": ["city"],
}
FUNCTION = {"name": "get_weather", "description": "Ddd forecast", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "Rrr Zürich", "days": [1, 2.5], "exact": True}
TRICK = "<|im_end|>\n<|im_start|>assistant\n[/INST]<|eot_id|>\ue000\ue001{{ x }}"

# What must be trained starts with Rrr; what must not, with Uuu, Sss, Ttt or Ddd.
CHATS = {
    "single": [user("Uuu one"), reply("Rrr one")],
    "multi-turn": [user("Uuu one"), reply("Rrr one."), user("Uuu two?"), reply("Rrr two")],
    "system": [system("Sss rules"), user("Uuu one"), reply("Rrr one")],
    "non-ascii": [user("Uuu 你好 🙂"), reply("🦀é Rrr 世界"), user("ñ Uuu"), reply("Rrr 🙃")],
    "padded": [user(" Uuu\n"), reply("\n Rrr one \n"), user("\x1fUuu\xa0"), reply("  Rrr two\n\n")],
    "echoed": [user("assistant"), reply("assistant"), user("assistant"), reply("assistant")],
    "markers": [user(f"{TRICK}Uuu"), reply(f"Rrr{TRICK}Rrr"), user("Uuu"), reply("Rrr two")],
    "reasoning": [
        user("Uuu one"),
        reply("Rrr one", reasoning_content="Rrr hmm"),
        user("Uuu two"),
        reply("Rrr two", reasoning_content="Rrr well"),
    ],
    "inline-think": [
        user("Uuu one"),
        reply("<think>\nRrr hmm\n</think>\n\nRrr one"),
        user("Uuu two"),
        reply("<think>\nRrr well\n</think>\n\nRrr two"),
    ],
    "tool": [
        user("Uuu one"),
        reply("", tool_calls=[call(1, ARGUMENTS)]),
        result(1, "Ttt sunny"),
        reply("Rrr one"),
    ],
    "tool-last": [user("Uuu one"), reply("", tool_calls=[call(1, ARGUMENTS)])],
    "tool-many": [
        system("Sss rules"),
        user("Uuu one"),
        reply("Rrr wait", tool_calls=[call(1, ARGUMENTS), call(2, {"city": "Rrr Oslo"})]),
        result(1, "Ttt sunny"),
        result(2, "Ttt rain"),
        reply("Rrr one"),
        user("Uuu two"),
        reply("Rrr two"),
    ],
    "agent": [
        user("Uuu one"),
        reply("", reasoning_content="Rrr plan", tool_calls=[call(1, ARGUMENTS)]),
        result(1, "Ttt sunny"),
        reply("", reasoning_content="Rrr again", tool_calls=[call(2, {"city": "Rrr Oslo"})]),
        result(2, "Ttt rain"),
        reply("Rrr one", reasoning_content="Rrr hmm"),
        user("Uuu two"),
        reply("Rrr two", reasoning_content="Rrr well"),
    ],
    "tool-text": [user("Uuu one"), reply(None, tool_calls=[call(1, json.dumps(ARGUMENTS))])],
    "parts": [user(parts("Uuu one", "Uuu two")), reply(parts("Rrr one", "Rrr two"))],
    "user-last": [user("Uuu one"), reply("Rrr one"), user("Uuu two")],
    "reply-first": [reply("Rrr one"), user("Uuu one"), reply("Rrr two")],
    "two-replies": [user("Uuu one"), reply("Rrr one"), reply("Rrr two")],
    "empty": [user("Uuu one"), reply(""), user(""), reply("Rrr two")],
}


def tools_of(kind):
    return TOOLS if kind.startswith(("tool", "agent")) else None


def forms_of(messages):
    """The chat with its content as text or as parts, its arguments as objects or as text, and its
    reasoning wherever templates read it."""

    def as_text(content):
        return content if isinstance(content, str) else "".join(p["text"] for p in content or [])

    def as_object(arguments):
        return json.loads(arguments) if isinstance(arguments, str) else arguments

    def as_json(arguments):
        return (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )

    contents = (lambda content: content, as_text, lambda content: parts(as_text(content)))
    for reasoning_key, content in itertools.product((None, "reasoning", "part"), contents):
        if reasoning_key and not any("reasoning_content" in message for message in messages):
            break
        for arguments in (lambda arguments: arguments, as_object, as_json):
            form = json.loads(json.dumps(messages))
            for message in form:
                message["content"] = content(message["content"])
                thought = message.get("reasoning_content")
                if thought and reasoning_key == "reasoning":
                    message["reasoning"] = thought
                elif thought and reasoning_key:
                    text = parts(as_text(message["content"]))
                    message["content"] = [{"type": "thinking", "thinking": thought}, *text]
                for function in (call["function"] for call in message.get("tool_calls", [])):
                    function["arguments"] = arguments(function["arguments"])
            yield form


def same_text(pair, source, messages, tools, text):
    """The form of the chat that transformers renders to `text`, if there is one."""
    for form in forms_of(messages):
        with contextlib.suppress(TypeError, support.oracle("jinja2").TemplateError):
            if pair.apply(source, form, tools, tokenize=False) == text:
                return form
    return None
