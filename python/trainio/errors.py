"""The exceptions of trainio. Each is also the built-in exception that a caller would expect."""

_BEFORE_HINT = "\n\nhint: "


class TrainioError(Exception):
    """Any failure. The text gives the cause, then a hint where there is a remedy."""

    def __init__(self, *args: object, hint: str | None = None, message: str | None = None) -> None:
        # torch raises a worker's exception again with this keyword, if its class has a `message`.
        args = args if message is None else (message,)
        super().__init__(*(args if hint is None else (f"{args[0]}{_BEFORE_HINT}{hint}",)))

    @property
    def message(self) -> str:
        """What failed, and where."""
        return str(self).partition(_BEFORE_HINT)[0]

    @property
    def hint(self) -> str | None:
        """What to do about it."""
        return str(self).partition(_BEFORE_HINT)[2] or None


class UsageError(TrainioError, ValueError):
    """Options that are wrong whatever the data is."""


class DataError(TrainioError, ValueError):
    """Data that is damaged, or that does not suit the job."""


class UnsupportedError(TrainioError, ValueError):
    """Valid input for which trainio cannot guarantee a correct result."""


class OutOfRangeError(TrainioError, IndexError):
    """An index past the end of a dataset."""


class StorageError(TrainioError, OSError):
    """The disk or the network failed."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file or Hub model that is not there."""


class ExistsError(StorageError, FileExistsError):
    """An output that is there already."""


class ClusterError(TrainioError, RuntimeError):
    """A Ray cluster that cannot be reached, or that cannot run the job."""
