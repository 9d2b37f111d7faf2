"""The `trainio` command."""

import sys

from trainio._native import run_cli


def main() -> int:
    """Run the command line of this process and return its exit code."""
    return run_cli(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
