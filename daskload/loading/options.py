"""The keywords that all loaders have. `Loader`'s docstring explains them."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from daskload.core.arrays import MIB
from daskload.steps.base import Steps
from daskload.storage.location import Url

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


# Which of a job's processes this is. Looked up at use, as a process group may start late.


class Ranks(NamedTuple):
    rank: int
    world_size: int


def process_group() -> Ranks | None:
    """Looked for among loaded modules: without torch there can be no group."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return Ranks(group.get_rank(), group.get_world_size())
    return None


def find_ranks(rank: int | None, world_size: int | None, inherited: Ranks | None = None) -> Ranks:
    """The arguments, else the process group (ours or our parent's), else the environment."""
    found = process_group() or inherited
    if world_size is None:
        world_size = found.world_size if found else int(os.environ.get("WORLD_SIZE") or 1)
    if rank is None and world_size == 1:
        rank = 0
    if rank is None and not found and not os.environ.get("RANK"):
        raise ValueError(
            f"The world size is {world_size}, but this process's rank is unknown. Pass rank=, "
            "start a process group, or set RANK; or pass world_size=1 to get every row."
        )
    if rank is None:
        rank = found.rank if found else int(os.environ["RANK"])
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1 = {world_size - 1}, not {rank}.")
    return Ranks(rank, world_size)
