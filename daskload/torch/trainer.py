"""Asks the running Lightning `Trainer` what it is doing.

Lightning casts only tensors, unshuffles only a `DataLoader`, and tells a dataset nothing. So a
callback notes the trainer (see `_daskload_lightning.py`), and its attributes are read here. Without
a trainer, or without an attribute, each answer is the one that holds outside Lightning.
"""

import logging
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points

import torch

from _daskload_lightning import running_trainer

_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}


def check_callback_is_installed() -> None:
    """Warns once, in a program that has imported Lightning, if no trainer could be noticed."""
    if "lightning" in sys.modules or "pytorch_lightning" in sys.modules:
        _warn_without_entry_point()


@cache
def _warn_without_entry_point() -> None:
    if not entry_points(group="lightning.pytorch.callbacks_factory", name="daskload"):
        logging.getLogger("daskload").warning(
            "daskload is not installed with its Lightning callback, so under a Trainer batches are "
            "not cast and a resume may repeat or skip rows. Install it with pip, or install it "
            "again if it is an editable install."
        )


def input_dtype() -> torch.dtype | None:
    """Returns the dtype that the trainer casts floating-point inputs to, if it does."""
    return _DTYPES.get(getattr(running_trainer(), "precision", ""))


def is_overfitting() -> bool:
    return bool(getattr(running_trainer(), "overfit_batches", 0))


def reloads_every_epoch() -> bool:
    """A trainer that does so begins two loops in each epoch, and drops the first."""
    return getattr(running_trainer(), "reload_dataloaders_every_n_epochs", 0) == 1


def is_resuming_training() -> bool:
    trainer = running_trainer()
    return all(getattr(trainer, name, None) for name in ("training", "ckpt_path", "global_step"))


def training_epoch_on(dataset: object) -> int | None:
    """Returns the epoch of the trainer's next step, if it trains on this dataset."""
    trainer = running_trainer()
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
    """Returns the training steps of each epoch, if `max_steps` bounds the trainer's run."""
    trainer = running_trainer()
    if getattr(trainer, "max_steps", -1) == -1:
        return None
    return getattr(trainer, "num_training_batches", None)


def recount_steps(n_steps: int, n_done: int | None) -> None:
    """Corrects the trainer's count of this epoch's steps, after a resume with other sizes.

    It ends an epoch, and validates, by its own count. `n_done` is None if the epoch is over.
    """
    trainer = running_trainer()
    # Lightning has no public way to do this. Without the write, this test of ours fails:
    # test_a_resume_with_other_steps_loses_no_row_and_no_validation.
    with suppress(AttributeError):
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if trainer.num_training_batches == n_steps and progress.is_last_batch == (n_done is None):
            counts = progress.current
            counts.increment_by((n_steps if n_done is None else n_done) - counts.ready)
