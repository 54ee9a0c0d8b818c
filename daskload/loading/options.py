"""Checks the keywords that all loaders have, and finds the rank where it is not given."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from numpy.typing import ArrayLike

from daskload.core.arguments import flag, optional_whole_number, whole_number
from daskload.core.arrays import MIB
from daskload.steps.base import Steps
from daskload.storage.location import Url

BUFFER_BYTES = 128 * MIB


@dataclass(slots=True, kw_only=True)
class LoaderOptions:
    """`Loader`'s docstring explains them. Those that depend on the data are checked against it."""

    batch_size: int
    fields: str | Sequence[str] | None
    steps: Steps | None
    shuffle: bool | Literal["stored"]
    seed: int
    drop_last: bool
    buffer_bytes: int | None
    bucket_by_length: bool | str
    groups: str | None
    group_rows: int | None
    weights: ArrayLike | None
    epoch_rows: int | None
    cache: Url | None
    cache_bytes: int | None
    rank: int | None
    world_size: int | None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> LoaderOptions:
        """Picks the options from a loader's arguments, given as its `locals()`."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size, minimum=1)
        if not isinstance(self.shuffle, str):
            self.shuffle = flag("shuffle", self.shuffle)
        elif self.shuffle != "stored":
            raise TypeError(f'shuffle must be True, False or "stored", not {self.shuffle!r}.')
        self.drop_last = flag("drop_last", self.drop_last)
        self.seed = whole_number("seed", self.seed, minimum=0)
        self.buffer_bytes = optional_whole_number("buffer_bytes", self.buffer_bytes, minimum=1)
        self.rank = optional_whole_number("rank", self.rank, minimum=0)
        self.world_size = optional_whole_number("world_size", self.world_size, minimum=1)
        if self.rank is not None and self.world_size is not None:
            find_ranks(self.rank, self.world_size)  # refuses a rank that is too high
        self.epoch_rows = optional_whole_number("epoch_rows", self.epoch_rows, minimum=1)
        self.cache_bytes = optional_whole_number("cache_bytes", self.cache_bytes, minimum=0)
        self.group_rows = optional_whole_number("group_rows", self.group_rows, minimum=1)
        self._check_groups()

    def _check_groups(self) -> None:
        if self.groups is None:
            if self.group_rows is not None:
                raise ValueError("group_rows cuts groups, so it needs groups= the name of a field.")
            return
        if not isinstance(self.groups, str):
            raise TypeError(f"groups is the name of a field, not {self.groups!r}.")
        if isinstance(self.bucket_by_length, str):
            raise ValueError(
                "With groups=, bucket_by_length goes by the groups' sizes, and not by a field. "
                "Pass bucket_by_length=True."
            )
        if self.weights is not None:
            raise ValueError(
                "weights draws single rows, and groups= gives each group once. Leave weights out, "
                "and weigh the loss by a field instead."
            )
        if self.epoch_rows is not None:
            raise ValueError(
                "epoch_rows draws single rows, and groups= gives each group once. Leave it out. "
                "For shorter epochs, break from the loop, and pass restart=False to go on there."
            )


class Ranks(NamedTuple):
    """Which of a job's processes this is. It is looked up at use, as a group may start late."""

    rank: int
    world_size: int


def process_group() -> Ranks | None:
    """Asks torch's process group, if there is one. It does not import torch."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return Ranks(group.get_rank(), group.get_world_size())
    return None


def find_ranks(rank: int | None, world_size: int | None, inherited: Ranks | None = None) -> Ranks:
    """Goes by the arguments, else the process group (or its parent's), else the environment."""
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
