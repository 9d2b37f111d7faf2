"""Follows a page as a reader does: block after block, in one folder and one Python session."""

import ast
import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

from support import COMMAND, missing_oracle

# Shell blocks find only these, so a new one cannot install anything or start a build.
TOOLS = ("cat", "head", "mkdir", "xz")


def parse(block):
    """Fails unless the block is well formed. It runs nothing."""
    if block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
    elif block.language in ("python", "toml", "json"):
        {"python": ast.parse, "toml": tomllib.loads, "json": json.loads}[block.language](block.code)
    else:
        raise AssertionError(f"{block}: no check knows the language {block.language!r}")


def make_tools(folder):
    """Fills `folder` to be the PATH of shell blocks."""
    (folder / "trainio").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    (folder / "trainio").chmod(0o755)
    for name in TOOLS:
        (folder / name).symlink_to(shutil.which(name) or missing_oracle(f"`{name}` is missing"))
    return folder


class Reader:
    """Works in the current folder. `names` are what the page leaves to its reader, like `model`."""

    def __init__(self, tools, names=()):
        self.tools, self.names = tools, {"__name__": "__main__", **dict(names)}

    def follow(self, block):
        parse(block)
        run = {"sh": self._shell, "python": self._python, "toml": self._save}.get(block.language)
        printed = run(block) if run else ""
        lines = {line.strip() for line in printed.splitlines()}
        for line in filter(None, map(str.strip, block.output.splitlines())):
            assert line in lines or line == "...", f"{block} shows {line!r}, and prints:\n{printed}"

    def _shell(self, block):
        command = [shutil.which("bash"), "-euo", "pipefail", "-c", block.code]
        variables = os.environ | {"PATH": str(self.tools)}
        done = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{block} failed:\n{block.code}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _python(self, block):
        # With the empty lines, a traceback gives the line of the page.
        code = compile("\n" * (block.line - 1) + block.code, block.page, "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, self.names)
        return printed.getvalue()

    def _save(self, block):
        """A first line such as `# run.toml` names the file."""
        if named := re.match(r"# ([\w-]+\.toml)\n", block.code):
            Path(named[1]).write_text(block.code)
        return ""
