"""The page of a checkpoint, and its search."""

import numpy as np
import pytest

from support import cli, cli_report, oracle

SHOWN = "node.checkVisibility() && node.querySelector('bdi').title"
FLAGS = "Array.from(node.querySelectorAll('em'), (flag) => flag.textContent)"
CELLS = "Array.from(node.querySelectorAll(':scope > span'), (cell) => cell.textContent).slice(1)"


def shown(page):
    return [name for name in page.each(".leaf", SHOWN) if name]


def by_name(page, expression):
    return dict(page.each(".leaf", f"[node.querySelector('bdi').title, {expression}]"))


def weights(*first, dtype="float32"):
    values = np.random.default_rng(0).normal(0, 0.02, (40, 50)).astype(dtype)
    values.flat[: len(first)] = first
    return values


@pytest.fixture
def save(tmp_path):
    def save(tensors):
        oracle("safetensors.numpy").save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return save


def test_tensors_are_flagged_for_their_values(view, save):
    cases = {
        "sound": (weights(), []),
        "nan": (weights(np.nan, np.nan, dtype="float16"), ["2 NaN"]),
        "inf": (weights(-np.inf), ["1 infinite"]),
        "spike": (weights(50, -50), ["2 outliers"]),
        "bad_rows": (weights(*[50] * 100), ["100 outliers"]),
        "blown_up": (weights() * 1e9, ["huge"]),
        "lora_B": (weights() * 0, ["all zeros"]),
        "bias": (np.zeros(50, "float32"), []),
        "exp_avg_sq": (weights(50), []),
        "counts": (np.array([1] * 99 + [10**9]), []),
        "empty": (np.zeros((0, 3), "float32"), []),
    }
    page = view(save({name: values for name, (values, _) in cases.items()}))
    assert by_name(page, FLAGS) == {name: flags for name, (_, flags) in cases.items()}
    assert [count for *_, count in page.rows("Flags")] == ["1", "1", "2", "1", "1"]
    assert page.figures()["Flagged"] == "6"

    rms = np.sqrt(np.mean(cases["spike"][0] ** 2))
    assert by_name(page, CELLS)["spike"] == ["float32", "40 × 50", "-50 to 50", f"{rms:.3}", "8 kB"]


def test_search_opens_the_matches_and_then_restores_the_tree(view, save):
    parts = ("attention.query", "attention.key", "mlp.up")
    tensors = {f"layers.{layer}.{part}": weights() for layer in range(30) for part in parts}
    tensors |= {"layers.17.mlp.up": weights(np.nan), "Head": weights(dtype="float16")}
    page = view(save(tensors))
    assert shown(page) == ["Head"]

    for query, names in [
        ("layers.2.", ["layers.2.attention.key", "layers.2.attention.query", "layers.2.mlp.up"]),
        ("KEY 9", [f"layers.{layer}.attention.key" for layer in (9, 19, 29)]),
        ("float16", ["Head"]),
        ("nan", ["layers.17.mlp.up"]),
        (".*", []),
    ]:
        page.type("#search", query)
        assert (shown(page), page.each("#found")) == (names, [f"{len(names)} of 91"])

    page.type("#search", " ")
    assert (shown(page), page.each("#found")) == (["Head"], [""])
    page.each("#flagged", "node.click()")
    assert shown(page) == ["layers.17.mlp.up"]


def test_of_very_many_tensors_the_flagged_are_kept(view, save, tmp_path):
    one = np.ones(1, "float32")
    tensors = {f"experts.{number // 100}.{number}": one for number in range(11_000)}
    page = view(save(tensors | {"last": one * np.nan}))
    assert (page.figures()["Tensors"], shown(page)) == ("11,001", ["last"])
    assert "leave out 1,001" in page.in_section("Tensors", "p")[0]
    assert (tmp_path / "page.html").stat().st_size < 3_000_000


def test_a_tie_counts_once_and_damage_is_a_fault(view, tmp_path):
    torch, path = oracle("torch"), tmp_path / "model.pt"
    shared, other = torch.ones(10, 25), torch.full((64,), 7, dtype=torch.uint8)
    torch.save({"embedding": shared, "head": shared, "other": other, "step": 12}, path)
    path.write_bytes(path.read_bytes().replace(bytes([7] * 64), bytes([8] * 64)))

    page = view(path)
    assert [page.figures()[label] for label in ("Size", "Step")] == ["1.06 kB", "12"]
    assert page.each(".leaf small") == ["tied to embedding"]
    assert by_name(page, FLAGS) == {"embedding": [], "head": [], "other": ["damaged"]}
    done = cli("inspect", path, "--html", tmp_path / "page.html")
    assert done.returncode == 1 and "fault         `other`" in done.stdout


def test_an_integer_is_shown_whole(view, save):
    assert "123456" in by_name(view(save({"step": np.array([123_456])})), CELLS)["step"]


def test_long_lists_and_names_are_cut_and_counted(view, tmp_path):
    torch = oracle("torch")
    values = {f"value{number}": number for number in range(250)}
    torch.save({"x" * 1000: torch.ones(2), **values}, tmp_path / "a.pt")
    [text] = view(tmp_path / "a.pt").each("body")
    assert "value199" in text and "value200" not in text and "50 more" in text
    assert "x" * 150 in text and "x" * 401 not in text


def test_verify_claims_no_checksum_that_is_not_there_and_a_name_forges_no_line(save):
    path = save({"empty": np.zeros(0, "float32"), "a\nfault  x": weights(np.nan)})
    assert cli_report("verify", path, "--allow-non-finite")["num_checksummed"] == 0
    assert "\nfault" not in cli("verify", path).stdout
