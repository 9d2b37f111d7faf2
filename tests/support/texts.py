"""Texts on which tokenizers are compared."""

import functools
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

# Where the rules of some pattern or normalizer differ from what one would guess.
FRAGMENTS = [
    *["a", "b", "Z", "the", " the", "The", "HTTP", "camelCase", "x" * 17, "tokenization"],
    *["'", "'s", "'S", "'t", "'re", "'RE", "'rE", "'ve", "'m", "'ll", "'d", "'\u017f", "\u2019s"],
    *["0", "12", "345", "67890", "\u0663", "\u00bd", "\u2167", "\uff11"],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", "\x0b", "\x0c"],
    *["\x85", "\xa0", "\u2003", "\u2028", "\u3000", "\u200b", "\ufeff", "\x1c"],
    *[".", ",", "!?", "/", "//", "(", "-", "_", "#", "##", "<", ">", "=" * 20, "\u2014", "\u3002"],
    *["\0", "\x04", "\x7f", "\xad", "\ufffd", "\ue000", "\U0010ffff", "\u2581", "\u2581\u2581"],
    *["\xe9", "e\u0301", "\u0301", "\u0323", "\u0307", "\u212b", "\u0130", "\u03a3", "\u01c5"],
    *["\ufb01", "\xa8", "\u2122", "\uff21", "\uff76", "\uff9e", "\u0344", "\U0001d165", "\u302e"],
    *["\u4e2d", "\u6587\u5b57", "\uf900", "\ud55c", "\u1112", "\u1161", "\u11ab", "\u3042"],
    *["\u0915", "\u093f", "\u094d", "\u0e01", "\u0e33", "\u0600", "\u0627", "\u043c\u0438\u0440"],
    *["\u3005", "\u3007", "\u2e80", "\u9fa6", "\U00020000", "\u30fb", "\u30fc", "\u3099", "\u30a0"],
    *["$", "+", "`", "\u20ac", "\xb2", "\xdf", "\u212a", "\u02b0", "\uff0c"],
    *["\U0001f600", "\u200d", "\ufe0f", "\U0001f1e9", "\xa9", "<0x41>", "<unk>", "[UNK]"],
]
ASCII_FRAGMENTS = [fragment for fragment in FRAGMENTS if fragment.isascii()]

SENTENCES = [
    "今天下午三点，我们在图书馆门口见面，然后一起去吃饭。",
    "雨が降っていたので、コーヒーを飲みながら本を読みました。",
    "오늘은 날씨가 좋아서 공원에서 산책을 했습니다.",
    "Вчера мы долго гуляли по набережной и пили чай.",
    "ΟΔΥΣΣΕΥΣ: πού είναι το πλοίο;",
    "ذَهَبَ الوَلَدُ إلى المدرسة في الساعة ٨.",
    "मैं कल सुबह बाज़ार जाऊँगा।",
    "วันนี้อากาศดีมาก ฉันจะไปตลาดน้ำ",
    "Tôi thích uống cà phê sữa đá. Größe, déjà vu, İstanbul.",
]

# Each puts a character where another rule decides its fate.
CONTEXTS = ["a{0}b", " {0}{0} ", "1{0}2", ".{0}'s", "\n{0}\n", "A{0}Bc", "e{0}\u0323", "  {0}"]


@functools.cache
def real(num_chars):
    """Python's manual and sources, and sentences in other scripts."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    documents = [*topics.values(), *(path.read_text("utf-8", "replace") for path in sources)]
    random.Random(0).shuffle(documents)
    chosen = list(SENTENCES)
    for document in documents:
        if num_chars > 0:
            chosen.append(document[: max(num_chars // 10, 2000)])
            num_chars -= len(chosen[-1])
    return chosen


def mixes(count, extra=(), seed=0):
    """Random strings of fragments. Half are ASCII, which takes another path."""
    rng = random.Random(seed)
    texts = []
    for index in range(count):
        alphabet = rng.sample(ASCII_FRAGMENTS if index % 2 else FRAGMENTS, rng.randint(2, 30))
        alphabet += rng.sample(list(extra), min(len(extra), 3))
        texts.append("".join(rng.choices(alphabet, k=rng.choice([1, 2, 3, 8, 30, 80]))))
    return texts


def scalars(step=1):
    """Every `step`th Unicode scalar value, and all of Latin-1."""
    codes = sorted({*range(256), *range(0, 0x110000, step)})
    return [chr(code) for code in codes if not 0xD800 <= code < 0xE000]


@functools.cache
def every_scalar():
    """Texts that hold every Unicode scalar value beside a letter, a digit and a space."""
    characters = scalars()
    # Beyond these are only ideographs, tags, private use and unassigned values.
    varied = [c for c in characters if c < "\U00020000"]
    return in_contexts(characters, ["a{0}1{0} {0}"]) + in_contexts(varied)


def in_contexts(characters, contexts=CONTEXTS):
    """Texts that together hold each character in each context."""
    return [
        "".join(map(context.format, characters[start : start + 64]))
        for context in contexts
        for start in range(0, len(characters), 64)
    ]
