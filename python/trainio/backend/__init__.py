"""One interface for running the same job in this process or on a Ray cluster.

Importing this loads neither torch, pandas nor Ray. Each is imported by the first call that uses it.
"""

from trainio.backend._base import Backend, BackendCapabilities, Resources
from trainio.backend._choice import resolve_backend
from trainio.backend._credentials import Credentials, StorageRoles
from trainio.backend._dataset import DatasetManager, FrameDataset
from trainio.backend._engine import FrameEngine, PandasEngine
from trainio.backend._keys import NamedFiles
from trainio.backend._local import LocalBackend
from trainio.backend._predictor import Predictor, register_predictor
from trainio.backend._preprocessing import Preprocessed, PreprocessingCache
from trainio.backend._ray import RayBackend
from trainio.backend._ray_engine import RayDataEngine
from trainio.backend._trainer import Trainer, TrainingResult, register_trainer
from trainio.backend._tuning import BatchSizeEvaluator
from trainio.backend._worker import Worker

__all__ = [
    "Backend",
    "BackendCapabilities",
    "BatchSizeEvaluator",
    "Credentials",
    "DatasetManager",
    "FrameDataset",
    "FrameEngine",
    "LocalBackend",
    "NamedFiles",
    "PandasEngine",
    "Predictor",
    "Preprocessed",
    "PreprocessingCache",
    "RayBackend",
    "RayDataEngine",
    "Resources",
    "StorageRoles",
    "Trainer",
    "TrainingResult",
    "Worker",
    "register_predictor",
    "register_trainer",
    "resolve_backend",
]
