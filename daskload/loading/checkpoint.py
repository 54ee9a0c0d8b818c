"""A loader's position as plain JSON, and back.

torch.distributed.checkpoint flattens a state, and reads back the keys of a fresh one. So a state
is flat, and every version has the same keys at every position: what varies goes into a value.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

from daskload.loading.plan import Order
from daskload.loading.stream import Position, Stream

# Version 1 knew a dataset by its id, and held `progress` as a dict. Up to version 2, an epoch
# without a shuffle was in stored order, and no window was spread.
_VERSION = 3
_BEFORE_DIGEST = " stored as "


class Checkpoints:
    """Makes a stream's states, and refuses those of other rows or settings."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @cached_property
    def header(self) -> dict[str, Any]:
        """What every state of this stream begins with."""
        stored = (_BEFORE_DIGEST.join(v.segment.fingerprint) for v in self._stream.row_source.views)
        return {"version": _VERSION, **self._stream.identity, "dataset": "+".join(stored)}

    def save(self, epoch: int, position: Position | None) -> dict[str, Any]:
        """`position` is None at the start of an epoch."""
        progress = position and {
            "n_shares": position.order.n_shares,
            "window_bytes": position.order.window_bytes,
            "bucket_rows": position.order.bucket_rows,
            "is_spread": position.order.is_spread,
            "is_source_order": position.order.is_source_order,
            "remaining": [[places.start, places.stop] for places in position.remaining],
        }
        return {**self.header, "epoch": epoch, "progress": progress and json.dumps(progress)}

    def load(self, state: Mapping[str, Any]) -> tuple[int, Position | None]:
        self.check(state, {}, "progress")
        stream, epoch, progress = self._stream, int(state["epoch"]), state["progress"]
        if progress is None:
            return epoch, None
        try:
            progress = json.loads(progress) if isinstance(progress, str) else progress
            remaining = [range(start, stop) for start, stop in progress["remaining"]]
            layout = [progress[name] for name in ("n_shares", "window_bytes", "bucket_rows")]
            layout += [progress.get(name, False) for name in ("is_spread", "is_source_order")]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"This state is damaged: its progress is {progress!r}. Load an earlier one."
            ) from None
        edges = [0, *(edge for places in remaining for edge in (places.start, places.stop))]
        if any(before > after for before, after in pairwise([*edges, stream.n_rows])):
            raise ValueError(
                "This state is damaged: its intervals overlap or run past the data. "
                "Load an earlier one."
            )
        return epoch, Position(
            Order(stream.shuffle is True, stream.seed, epoch, *layout), remaining
        )

    def check(self, state: Mapping[str, Any], settings: Mapping[str, Any], position: str) -> None:
        """The state must have this header and these settings, an epoch, and the key `position`."""
        if not isinstance(state, Mapping):
            raise TypeError(
                f"A state is the dict that state_dict gave, not {type(state).__name__}."
            )
        version = state.get("version")
        expected = {**(self._stream.identity if version == 1 else self.header), **settings}
        if version in (1, 2):
            expected |= {"version": version, "shuffle": self._stream.shuffle is True}
        for name in (*expected, "epoch", position):
            if name not in state:
                raise ValueError(f"This is not such a loader's state: it has no {name!r}.")
        for name, value in expected.items():
            if state[name] != value and name == "dataset":
                self._refuse_other_members(str(state[name]), state["epoch"])
            if state[name] != value:
                raise ValueError(
                    f"This state was saved with {name} {state[name]!r}, and the loader has "
                    f"{value!r}. {_cure(name, state, value)}, or leave the state out and start "
                    f"its epoch afresh with set_epoch({state['epoch']})."
                )

    def _refuse_other_members(self, saved: str, epoch: Any) -> None:
        view, *others = self._stream.row_source.views
        if others or "+" in saved or "member" not in saved + self.header["dataset"]:
            return
        then = saved.partition(_BEFORE_DIGEST)[2].split(",")
        now = [(segment.name, segment.fingerprint[1]) for _, segment in view.segment.members]
        changes = (
            f"{name} was {f'member {then.index(digest)}' if digest in then else 'not among them'}"
            for number, (name, digest) in enumerate(now)
            if then[number : number + 1] != [digest]
        )
        change = next(changes, "the last are gone" if len(then) > 1 else "one is no concatenation")
        raise ValueError(
            f"This state was saved on a list of {len(then)} member(s), and the loader has another, "
            f"of {len(now)}: {change}. Open the members that it was saved on, in their order, or "
            f"leave the state out and start its epoch afresh with set_epoch({epoch})."
        )


def _cure(name: str, state: Mapping[str, Any], value: Any) -> str:
    if name == "version":
        return "Upgrade daskload"
    if name != "dataset":
        return "Make the loader as it was made then"
    if state["version"] == 1:
        return "A state this old knows a dataset only by its id. Load it on a copy of that folder"
    if sorted(str(state[name]).split("+")) == sorted(value.split("+")):
        return "Give mix its datasets in the order that they had then"
    if "rows of Parquet" in value:
        return (
            "Its files, or the keywords of open_parquet, are not the same. Open it as it was "
            "opened then, and if the table has grown, list the files or partitions that it had"
        )
    if _sizes(str(state[name])) != _sizes(value):
        return "These are other rows. Load it on the dataset that it came from"
    # A position counts rows through shuffled row groups, so other groups would repeat some rows.
    return (
        "The sizes agree, but the values, their order or the row groups differ. Copy the first "
        "dataset's folder, or write it again with the same source, seed, row_group_bytes and "
        "release"
    )


def _sizes(datasets: str) -> list[str]:
    return [dataset.partition(_BEFORE_DIGEST)[0] for dataset in datasets.split("+")]
