"""Our parser of JSON rows beside serde_json and jiter."""

import argparse
import sys
from pathlib import Path

from harness import ROOT, print_table, run

COMPARE_PARSERS = ROOT / "target/release/examples/compare_parsers"
JOBS = {"tree": "Whole rows", "text": "One string"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON lines")
    parser.add_argument("key", nargs="?", help="also time finding only the string under this key")
    args = parser.parse_args()
    if not COMPARE_PARSERS.exists():
        sys.exit("run this through scripts/benchmark, which builds the `compare_parsers` example")
    report = run([COMPARE_PARSERS, args.file, *filter(None, [args.key])], num_cores=1).report
    print_table(
        f"Parsing `{args.file.name}`",
        "MB a second on one thread, for lines in memory. Best of 5, in turns. Only trainio looks "
        "for duplicate keys.",
        ["Job", *report["tree"]],
        [
            [name, *(f"{speed:,.0f}" for speed in report[job].values())]
            for job, name in JOBS.items()
            if job in report
        ],
    )


if __name__ == "__main__":
    main()
