"""The page of a run file."""

import pytest

from support import cli_report

TEXTS = [f"This is text number {number}." for number in range(50)]


@pytest.fixture
def run_file(tmp_path, tokenized):
    """Writes a run of 4,000 GPT samples, with `more` settings, over sources a, b, c and so on."""

    def run_file(more, num_sources=2):
        for name in "abcdefgh"[:num_sources]:
            tokenized(name, [f"{name}: {text}" for text in TEXTS])
        path = tmp_path / "run.toml"
        start = 'kind = "gpt"\nseq_length = 8\nnum_samples = 4000\nsplit = "1,0,0"\n'
        path.write_text(f"{start}micro_batch_size = 10\n{more}")
        return path

    return run_file


def test_shares_epochs_and_batch_sizes_follow_the_steps(view, run_file):
    run = run_file("""
        paths = [3, "a_text_document", 1, "b_text_document"]
        global_batch_size = 20
        rampup_batch_size = [10, 10, 1000]
        stages = [{ start = 2000, paths = "b_text_document" }]
    """)
    plan, page = cli_report("plan", run), view(run)
    assert cli_report("inspect", run) == plan
    assert page.rows("Batch sizes") == [
        ["0 to 99", "0", "10", "1"],
        ["100 to 249", "1,000", "20", "2"],
    ]
    points = "Array.from(node.points, ({x, y}) => [x, y])"
    assert page.in_section("Batch schedule", "polyline", points) == [
        [[0, 50], [40, 50], [40, 0], [100, 0]]
    ]
    assert page.in_section("Blend shares", "rect title") == [
        "b_text_document, steps 0 to 149: 25.0%",
        "a_text_document, steps 0 to 149: 75.0%",
        "b_text_document, steps 150 to 249: 100%",
    ]

    epochs = {source["path"][0]: source["num_epochs"] for source in plan["splits"][0]["sources"]}
    b, a = (dict(line) for line in page.in_section("Epochs of each source", "polyline", points))
    top = float(page.in_section("Epochs of each source", "text.y")[-1])
    # The blend changes after 60% of the steps, by when b has given 500 of its 2,500 samples.
    drawn = [top * (100 - y) / 100 for y in (a[0], a[60], a[100], b[60], b[100])]
    wanted = [0, epochs["a"], epochs["a"], epochs["b"] / 5, epochs["b"]]
    assert drawn == pytest.approx(wanted, rel=0.01)


def test_series_differ_without_colour_and_small_sources_are_joined(view, run_file):
    names = [f"{name}_text_document" for name in "abcdefgh"]
    page = view(run_file(f"paths = {names}", num_sources=8))
    assert page.in_section("Blend shares", "li")[-1] == "3 other sources"
    fills = page.in_section("Blend shares", ".plot .area", "getComputedStyle(node).fill")
    assert len(set(fills)) == 6 and sum(fill.startswith("url") for fill in fills) == 5
    dashes = "getComputedStyle(node).strokeDasharray"
    assert len(set(page.in_section("Epochs of each source", "polyline", dashes))) == 6
    assert len([row for row in page.rows("The train split") if len(row) == 6]) == 8


def test_the_cyclic_sampler_gets_averages(view, run_file):
    run = run_file("""
        paths = "a_text_document"
        sampler = "cyclic"
        stages = [{ start = 3000, paths = "b_text_document" }]
    """)
    page = view(run)
    assert "averages" in page.in_section("Blend shares", "p")[0]
    assert page.in_section("Blend shares", "rect title")[0].endswith("steps 0 to 399: 75.0%")


@pytest.mark.parametrize("batch_size", [2, 64])
def test_a_run_over_packs(view, packs, batch_size):
    run = packs.with_name("run.toml")
    run.write_text(f'kind = "packed"\npaths = "{packs.name}"\nmicro_batch_size = {batch_size}')
    assert view(run).figures()["Steps"] == str(cli_report("plan", run)["num_steps"])


def test_a_stage_that_the_run_never_reaches_is_pointed_out(run_file):
    run = run_file("""
        paths = [3, "a_text_document", 1, "b_text_document"]
        stages = [{ start = 4000, paths = "b_text_document" }]
    """)
    assert (
        "the run ends before the stage that starts at sample 4,000"
        in cli_report("plan", run)["notes"]
    )


def test_a_chart_says_when_it_joins_stages(view, run_file):
    def texts(num_stages):
        starts = range(1, num_stages + 1)
        stages = (
            f'{{ start = {20 * at}, paths = "{"ab"[at % 2]}_text_document" }}' for at in starts
        )
        page = view(run_file(f'paths = "a_text_document"\nstages = [{", ".join(stages)}]'))
        return "".join(page.in_section("Blend shares", "p"))

    assert "average of several" not in texts(100)
    assert "average of several" in texts(101)


def test_long_tables_and_lists_of_warnings_are_cut(view, run_file):
    stages = (f'{{ start = {5000 + at}, paths = "b_text_document" }}' for at in range(30))
    schedule = " ".join(f"{240 * at}:{10 + 10 * (at % 2)}" for at in range(120))
    page = view(
        run_file(f"""
        paths = "a_text_document"
        stages = [{", ".join(stages)}]
        step_batch_size_schedule = "{schedule}"
    """)
    )
    assert len(page.rows("Batch sizes")) == 100
    *shown, rest = page.each(".alert")
    assert len(shown) == 20 and "11 more" in rest
