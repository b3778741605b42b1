"""Checks and measures a model of Llama 3 8B's shape on a GPU: python -m benchmarks.gpu

With `--device cpu` the model is tiny, and the figures show only that this script runs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.gpu.sizes import SIZES
from common.machine.errors import StartupError
from common.machine.gpus import gpus_for

PARTS = ("model", "speed", "replies", "variants")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument(
        "--part", choices=PARTS, help="only this; `model` saves what the next two read"
    )
    parser.add_argument("--folder", type=Path, help="where the model is kept; it takes 16 GB")
    options = parser.parse_args()
    try:
        gpus_for("cuda" if options.device == "cuda" else "native")
    except StartupError as error:
        parser.exit(1, f"{error}; `make bench-gpu DEVICE=cpu` needs no GPU\n")
    if options.part and not options.folder:
        parser.error("--part needs --folder")
    if options.part:
        if options.device == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
        import_module(f"benchmarks.gpu.{options.part}").run(options.folder, SIZES[options.device])
        return
    # Each part runs in its own process, so that it has the whole card.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.gpu", f"--device={options.device}"]
        command.append(f"--folder={options.folder or scratch}")
        sys.exit(any(subprocess.run([*command, "--part", part]).returncode for part in PARTS))


if __name__ == "__main__":
    main()
