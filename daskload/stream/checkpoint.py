"""A loader's position as plain JSON, and back."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from daskload.stream.plan import Order
from daskload.stream.stream import Position, Stream

_VERSION = 1


def save(stream: Stream, epoch: int, position: Position | None) -> dict[str, Any]:
    """`position` is None at the start of an epoch."""
    progress = position and {
        "n_shares": position.order.n_shares,
        "window_bytes": position.order.window_bytes,
        "bucket_rows": position.order.bucket_rows,
        "remaining": [[places.start, places.stop] for places in position.remaining],
    }
    return {"version": _VERSION, **stream.identity, "epoch": epoch, "progress": progress}


def load(stream: Stream, state: Mapping[str, Any]) -> tuple[int, Position | None]:
    require_same({"version": _VERSION, **stream.identity}, state)
    epoch, progress = int(state["epoch"]), state["progress"]
    if progress is None:
        return epoch, None
    remaining = [range(start, stop) for start, stop in progress["remaining"]]
    edges = [0, *(edge for places in remaining for edge in (places.start, places.stop))]
    if any(before > after for before, after in pairwise([*edges, stream.n_rows])):
        raise ValueError("This state is damaged: its intervals overlap or run past the data.")
    layout = (progress[name] for name in ("n_shares", "window_bytes", "bucket_rows"))
    return epoch, Position(Order(stream.shuffle, stream.seed, epoch, *layout), remaining)


def require_same(expected: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that state_dict gave, not {type(state).__name__}.")
    for name, own in expected.items():
        if name not in state:
            raise ValueError(f"This is not such a loader's state: it has no {name!r}.")
        if state[name] != own:
            raise ValueError(
                f"This state was saved with {name} {state[name]!r}, and the loader has {own!r}. "
                "Make the loader as it was made then, or start a fresh epoch with set_epoch."
            )
