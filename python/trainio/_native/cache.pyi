from collections.abc import Mapping, Sequence
from typing import Any, Self, final

__all__ = ["LOCK_TIMEOUT", "Claim", "fingerprint", "hold", "locate"]

LOCK_TIMEOUT: float

@final
class Claim:
    def __new__(
        cls,
        key: Mapping[str, object],
        folder: str | None,
        output: str | None,
        overwrite: bool,
        sources: Sequence[str],
        lock_timeout: float,
    ) -> Self: ...
    def state(self) -> dict[str, Any]: ...
    def finish(self, report: object) -> None: ...
    def close(self) -> None: ...

def hold(path: str, folder: str | None) -> Claim: ...
def locate(key: Mapping[str, object], folder: str | None) -> tuple[str, bool]: ...
def fingerprint(source: str, folder: str | None, output: str | None) -> str: ...
