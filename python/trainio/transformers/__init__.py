"""transformers' `Trainer`, fed by a `Loader` when it is given one of trainio's datasets."""

from trainio._extras import require

require("transformers", needed_by="`trainio.transformers`", install="trainio[transformers]")
require("accelerate", needed_by="`trainio.transformers`", install="trainio[transformers]")

from trainio.transformers._trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
