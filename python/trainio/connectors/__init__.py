from trainio.connectors._convert import (
    import_native as import_checkpoint,
    export_native as export_checkpoint,
    families,
)
