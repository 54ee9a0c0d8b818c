"""Runs one peer: `write MODULE FOLDER SETTINGS ARRAYS`, or `epochs MODULE FOLDER SETTINGS ...`."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.contestant import enter
from benchmarks.epochs import time_epochs
from benchmarks.peers.shuffled import Shuffled


def write(module: str, folder: str, settings: str, arrays: str, n_rows: str) -> None:
    source = Shuffled.load(Path(arrays), int(n_rows))
    import_module(f"benchmarks.peers.{module}").write(source, Path(folder), **json.loads(settings))


def epochs(module: str, folder: str, settings: str, buffer_rows: str, check: str) -> dict[str, Any]:
    peer = import_module(f"benchmarks.peers.{module}")
    epoch = peer.open_epoch(Path(folder), int(buffer_rows), **json.loads(settings))
    return time_epochs(epoch, check=check == "True")


if __name__ == "__main__":
    enter(globals())
