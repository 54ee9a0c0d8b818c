"""What Lightning's `Trainer` is doing, if it is the caller.

Lightning casts only tensors, unshuffles only a `DataLoader`, and tells a dataset nothing. So the
trainer is found on the call stack, and its attributes are read. Without one, or without
an attribute, each answer is the one that holds outside Lightning.
"""

import inspect
import sys
from contextlib import suppress
from typing import Any

import torch

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}


def input_dtype() -> torch.dtype | None:
    """What the trainer casts floating-point inputs to, if it does."""
    return _DTYPES.get(getattr(_trainer(), "precision", ""))


def is_overfitting() -> bool:
    return bool(getattr(_trainer(), "overfit_batches", 0))


def reloads_every_epoch() -> bool:
    """If so, it begins two loops in each epoch, and drops the first."""
    return getattr(_trainer(), "reload_dataloaders_every_n_epochs", 0) == 1


def is_resuming_training() -> bool:
    trainer = _trainer()
    return all(getattr(trainer, name, None) for name in ("training", "ckpt_path", "global_step"))


def training_epoch_on(dataset: object) -> int | None:
    """The epoch that the trainer's next step belongs to, if it trains on this dataset."""
    trainer = _trainer()
    if not getattr(trainer, "training", False):
        return None
    loaders = getattr(trainer, "train_dataloader", None)
    if not isinstance(loaders, list | tuple):
        loaders = loaders.values() if isinstance(loaders, dict) else [loaders]
    if not any(getattr(loader, "dataset", loader) is dataset for loader in loaders):
        return None
    with suppress(AttributeError):
        epochs = trainer.fit_loop.epoch_progress.current
        if trainer.is_last_batch:  # a checkpoint from that step has yet to count its epoch as done
            return int(max(epochs.started, epochs.processed))
        return int(epochs.processed)
    return None


def steps_an_epoch() -> float | None:
    """The training steps that the trainer takes of each epoch, if `max_steps` bounds its run."""
    trainer = _trainer()
    if getattr(trainer, "max_steps", -1) == -1:
        return None
    return getattr(trainer, "num_training_batches", None)


def recount_steps(n_steps: int, n_done: int | None) -> None:
    """Restate how far the trainer is into its epoch, now that an epoch may have other steps.

    It ends an epoch, and validates, by its own count. `n_done` is None if the epoch is over.
    """
    trainer = _trainer()
    with suppress(AttributeError):
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if trainer.num_training_batches == n_steps and progress.is_last_batch == (n_done is None):
            counts = progress.current
            counts.increment_by((n_steps if n_done is None else n_done) - counts.ready)


def _trainer() -> Any:
    """Looked for among loaded modules, since Lightning is not a dependency."""
    for package in _PACKAGES:
        trainer_class = getattr(sys.modules.get(package), "Trainer", None)
        frame = inspect.currentframe()
        while trainer_class and frame and (frame := frame.f_back):
            is_in_its_module = frame.f_globals.get("__name__") == trainer_class.__module__
            if is_in_its_module and isinstance(frame.f_locals.get("self"), trainer_class):
                return frame.f_locals["self"]
    return None
