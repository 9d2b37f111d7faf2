"""The exceptions of trainio. Each is also the built-in exception that a caller would expect."""


class TrainioError(Exception):
    """Any failure. The text gives the cause, then a hint where there is a remedy."""


class UsageError(TrainioError, ValueError):
    """Options that are wrong whatever the data is."""


class DataError(TrainioError, ValueError):
    """Data that is damaged, or that does not suit the job."""


class UnsupportedError(TrainioError, ValueError):
    """Sound input that trainio cannot process with a result known to be right."""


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
