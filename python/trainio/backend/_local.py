"""The local backend, which needs no cluster."""

from collections.abc import Mapping
from functools import cache
from typing import Self

from trainio._values import StrPath
from trainio.backend._base import Backend
from trainio.backend._credentials import RoleOptions, StorageRoles
from trainio.backend._dataset import DatasetManager
from trainio.backend._engine import PandasEngine


class LocalBackend(Backend):
    """Does everything in this process, with pandas. The arguments are those of `Backend`."""

    BACKEND_TYPE = "local"

    def __init__(
        self,
        dataset_manager: DatasetManager | None = None,
        cache_dir: StrPath | None = None,
        credentials: Mapping[str, RoleOptions] | None = None,
    ) -> None:
        roles = StorageRoles(credentials)
        super().__init__(dataset_manager or DatasetManager(PandasEngine(roles)), cache_dir, roles)

    @classmethod
    @cache
    def shared_instance(cls) -> Self:
        """One backend with no arguments for the whole process."""
        return cls()

    def initialize(self) -> None:
        """There is nothing to start."""
