"""Tells daskload which Lightning `Trainer` is running, through a callback.

Lightning loads this module through an entry point, for every `Trainer` in an environment that has
daskload. It lies outside the package so that this imports nothing else of ours. The callback is
added even if daskload has not been imported, since `train_dataloader` may be the first to do so.
It has no state, so checkpoints do not mention it.
"""

import threading
from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

# Each trainer that has begun a run in this process, with its thread. The latest is last.
_threads: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def running_trainer() -> Any:
    """Returns the innermost trainer that this thread is running, or None."""
    for reference in reversed(_threads.keyrefs()):
        trainer = reference()
        # No hook is sure to be called after an exception, but the status is always set.
        is_running = trainer is not None and trainer.state.status == "running"
        if is_running and _threads.get(trainer) == threading.get_ident():
            return trainer
    return None


def lightning_callback() -> Any:
    return _callback("lightning.pytorch")


def pytorch_lightning_callback() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    return _callback_class(package)()


@cache
def _callback_class(package: str) -> Any:
    """Each of Lightning's two packages has a `Callback` of its own to derive from."""
    base: Any = import_module(package).Callback

    class DaskloadCallback(base):  # type: ignore[misc]
        def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
            """Runs as fit, validate, test or predict begins, in the process of each rank."""
            _threads.pop(trainer, None)
            _threads[trainer] = threading.get_ident()

        def __reduce__(self) -> tuple[Any, ...]:  # ddp_spawn pickles the trainer
            return _callback, (package,)

    return DaskloadCallback
