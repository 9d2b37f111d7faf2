"""A user's connector, and a command that runs it: SOURCE [OUTPUT]."""

import os
import sys
import time
from pathlib import Path

from trainio.connectors import Connector


class Upper(Connector[str, str]):
    """Logs each run beside its source, and waits half-way while the file `hold` is there."""

    def init(self):
        return (self / "text").read_text().upper()

    def apply(self, output_path, suffix=""):
        output_path.mkdir()
        (output_path / "first").write_text("half")
        with (self.parent / "runs").open("a") as log:
            log.write(f"{os.getpid()}\n")
        while (self.parent / "hold").exists():
            time.sleep(0.01)
        (output_path / "text").write_text(self.init() + suffix)


if __name__ == "__main__":
    print("started", flush=True)
    print(
        Path(
            Upper(sys.argv[1])(*sys.argv[2:3], overwrite="overwrite" in sys.argv[3:]), "text"
        ).read_text()
    )
