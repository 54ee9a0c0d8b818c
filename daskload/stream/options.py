"""The keywords that all loaders have. `Loader`'s docstring explains them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from daskload.step_kinds.base import Steps
from daskload.storage.location import Url
from daskload.support.arrays import MIB

BUFFER_BYTES = 128 * MIB


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamOptions:
    batch_size: int
    fields: str | Sequence[str] | None
    steps: Steps | None
    shuffle: bool | Literal["stored"]
    seed: int
    drop_last: bool
    buffer_bytes: int | None
    bucket_by_length: bool
    weights: ArrayLike | None
    epoch_rows: int | None
    cache: Url | None
    cache_bytes: int | None
    rank: int | None
    world_size: int | None
