"""Converts models between formats. Each conversion runs once, under a lock, and is atomic.

`import_checkpoint` and `export_checkpoint` use trainio's own converters, or a `Connector` that you
have registered. `load` gives a transformers model. Importing this package loads no framework.
"""

from trainio.connectors._connector import Connector, Conversion
from trainio.connectors._convert import families, family_of
from trainio.connectors._load import load
from trainio.connectors._model import ModelConnector
from trainio.connectors._registry import (
    export_checkpoint,
    import_checkpoint,
    register_exporter,
    register_importer,
)

__all__ = [
    "Connector",
    "Conversion",
    "ModelConnector",
    "export_checkpoint",
    "families",
    "family_of",
    "import_checkpoint",
    "load",
    "register_exporter",
    "register_importer",
]
