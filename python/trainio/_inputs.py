"""The inputs of a job: paths, rows in memory, and the sources of a mix."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from trainio._rows import Chunks, Rows, chunks_of, has_splits, is_plain_column, is_table, split_of
from trainio._values import StrPath, as_names, as_paths, check_path_list, keywords, name_of
from trainio.errors import UsageError

Data: TypeAlias = StrPath | Rows | Iterable[StrPath | Rows]


class Source:
    """One source of a mix for `pack`. It has at most one of `share`, `repeat` and `rows`.

    Args:
        data: What `pack` takes as its input: paths, or rows in memory.
        name: What reports call it. The default is its path.
        share: Its share of the trained tokens, such as 0.3.
        repeat: How many times its rows are used, such as 2 or 0.5.
        rows: How many of its rows are used.
        **options: Options of `pack` for this source alone, such as `split` or `columns`.
    """

    def __init__(
        self,
        data: Data,
        name: str | None = None,
        *,
        share: float | None = None,
        repeat: float | None = None,
        rows: int | None = None,
        **options: Any,
    ) -> None:
        if "path" in options:
            raise UsageError("a `Source` takes its path as its first argument")
        self.data, self.name, self.options = data, name, options
        self.share, self.repeat, self.rows = share, repeat, rows

    def __repr__(self) -> str:
        is_path = isinstance(self.data, str | os.PathLike)
        data = name_of(self.data) if is_path else f"<{type(self.data).__name__}>"  # type: ignore[arg-type]
        given = keywords(vars(self), "data", "options") | self.options
        return f"Source({', '.join([repr(data), *(f'{k}={v!r}' for k, v in given.items())])})"


Inputs: TypeAlias = Data | Source | Iterable[StrPath | Rows | Source]


class InputNames:
    """Gives each input a name. Rows in memory get one such as `<rows>`, and are kept in `rows`."""

    def __init__(self, reach: Callable[[StrPath], StrPath]) -> None:
        self.rows: dict[str, Chunks] = {}
        self._reach = reach
        self._counts = Counter[str]()

    def job_options(self, inputs: Inputs | None, options: dict[str, Any]) -> dict[str, Any]:
        """`options` with the names of the inputs and test sets, and with any sources of a mix."""
        items = [] if inputs is None else _items(inputs)
        if any(map(_is_chat, items)):
            hint = 'give each as a row, `{"messages": chat}`'
            raise UsageError("the inputs are lists of messages", hint=hint)
        if "decontaminate" in options:
            given = options["decontaminate"]
            tests = _items(given) or ([] if isinstance(given, list | tuple) else [[]])
            tests = [
                split_of(it, None, "test", "validation") if has_splits(it) else it for it in tests
            ]
            options["decontaminate"] = self._names(tests, {}, "test rows")
        if not any(isinstance(item, Source) for item in items):
            names = self._names(items, options, "rows")
            return options | {"inputs": names}
        if "unpacked" not in options:
            raise UsageError(
                "only `pack` takes a `Source`",
                hint="tokenize each source alone, and give the weights to `build_datasets`",
            )
        sources = [item if isinstance(item, Source) else Source([item]) for item in items]
        tables = [self._table(source, options.get("split")) for source in sources]
        return options | {"inputs": [], "sources": tables}

    def _table(self, source: Source, split: str | None) -> dict[str, Any]:
        table = keywords(vars(source) | source.options, "data", "options")
        if "ignore_columns" in table:
            table["ignore_columns"] = as_names(table["ignore_columns"])
        items = _items(source.data) or [[]]
        if split and any(map(has_splits, items)):
            table.setdefault("split", split)
        paths = self._names(items, table, source.name or "rows")
        return {"path": paths} | table

    def _names(self, items: list[Any], options: dict[str, Any], label: str) -> list[str]:
        """Takes `split` out of `options` if it applies to a `DatasetDict` and to no folder."""
        names, split = [], options.get("split")
        if any(map(has_splits, items)) and all(Path(it).is_file() for it in items if _is_path(it)):
            options.pop("split", None)
        for item in items:
            if not _holds_rows(item):
                names += as_paths(map(self._reach, as_paths([item])))
                continue
            self._counts[label] += 1
            name = f"<{label}>" if self._counts[label] == 1 else f"<{label} {self._counts[label]}>"
            while name in self.rows:
                name += "'"
            self.rows[name] = chunks_of(split_of(item, split) if has_splits(item) else item, name)
            names.append(name)
        return names


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and first.keys() == {"role", "content"}


def _holds_rows(value: object) -> bool:
    if isinstance(value, list | tuple) and value and _is_path(value[0]):
        return False
    is_other = isinstance(value, str | bytes | os.PathLike | Mapping)
    return is_table(value) or (isinstance(value, Iterable) and not is_other)


def _items(inputs: Any) -> list[Any]:
    """One input or several, as a list. The first item of an iterable tells rows from inputs."""
    is_one = _is_path(inputs) or isinstance(inputs, Source) or is_table(inputs)
    if is_one and not is_plain_column(inputs):
        return [inputs]
    check_path_list(inputs)
    rest = iter(inputs)
    first = list(itertools.islice(rest, 1))
    if first and isinstance(first[0], Mapping) and not has_splits(first[0]):
        return [itertools.chain(first, rest)]
    return [*first, *rest]
