"""A loader's `transform=`, checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

from daskload.torch.batch import SparseBatch


def checked_transform(transform: Any) -> Callable[[SparseBatch], Any]:
    if transform is None:
        return _unchanged
    if isinstance(transform, type) or not callable(transform):
        raise TypeError(
            f"transform is a function, or like MixUp() with its brackets; not {transform!r}."
        )
    return partial(_transformed, transform)


def _unchanged(batch: SparseBatch) -> SparseBatch:
    return batch


def _transformed(transform: Callable[[SparseBatch], Any], batch: SparseBatch) -> Any:
    try:
        return transform(batch)
    except StopIteration as error:  # the loop would take it for the end of the epoch
        raise RuntimeError(
            f"The transform {transform!r} raised StopIteration. If it calls next(), give it an "
            "iterator that lasts the epoch; to end an epoch early, break from the loop."
        ) from error
