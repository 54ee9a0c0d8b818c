"""Saves a loader's position as plain JSON, and loads it back.

torch.distributed.checkpoint flattens a state, and reads back the keys of a fresh one. So a state
is flat, and every version has the same keys at every position. What has more to say than a key's
name suggests, or varies in shape, is one value of JSON text.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from daskload.loading.plan import Order, WindowPlan
from daskload.loading.stream import EpochRemainder, Stream

_VERSION = 3
_RELEASED_VERSIONS = (1, 2)  # the last section of this file reads them


@dataclass(slots=True)
class WorkerPosition:
    """How far a DataLoader worker is into its shard of an epoch."""

    epoch: int
    shard: int
    n_done: int  # batches
    window: WindowPlan
    takes_turns: bool  # its shard is every n-th batch, and not consecutive ones


class _Fingerprint(NamedTuple):
    """Identifies a dataset's stored rows, as `Segment.fingerprint` does."""

    size: str
    digest: str  # for a concatenation, those of its members between commas


class Checkpoints:
    """Makes a stream's states, and refuses those of other rows or settings."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def save(self, epoch: int, position: EpochRemainder | None) -> dict[str, Any]:
        """Makes the state of a `Loader`. `position` is None at the start of an epoch."""
        if position is None:
            return {**self._header, "epoch": epoch, "progress": None}
        order = position.order
        progress = {
            "n_shards": order.n_shards,
            "window": order.window._asdict(),
            "bucket_rows": order.bucket_rows,
            "remaining": [[places.start, places.stop] for places in position.remaining],
        }
        if order.bucket_field is not None:
            progress["bucket_field"] = order.bucket_field
        return {**self._header, "epoch": epoch, "progress": json.dumps(progress)}

    def load(self, state: Mapping[str, Any]) -> tuple[int, EpochRemainder | None]:
        self._check(state, {}, "progress")
        stream = self._stream
        epoch = int(state["epoch"])
        saved = state["progress"]
        if saved is None:
            return epoch, None
        try:
            progress = _released_progress(saved) if _is_released(state) else json.loads(saved)
            remaining = [range(start, stop) for start, stop in progress["remaining"]]
            order = Order(
                shuffle=stream.shuffle is True,
                seed=stream.seed,
                epoch=epoch,
                n_shards=progress["n_shards"],
                window=WindowPlan(**progress["window"]),
                bucket_rows=progress["bucket_rows"],
                bucket_field=progress.get("bucket_field"),
            )
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"This state is damaged: its progress is {saved!r}. Load an earlier one."
            ) from None
        if order.bucket_field is not None:  # the rest of the epoch keeps its order
            stream.checked_sequence(order.bucket_field)
        edges = [0, *(edge for places in remaining for edge in (places.start, places.stop))]
        if any(before > after for before, after in pairwise([*edges, stream.n_items])):
            raise ValueError(
                "This state is damaged: its intervals overlap or run past the data. "
                "Load an earlier one."
            )
        return epoch, EpochRemainder(order, remaining)

    def save_worker(self, position: WorkerPosition, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Makes the state of a DataLoader worker, which loads only under the same `settings`."""
        done = {
            "n_done": position.n_done,
            "shard": position.shard,
            "takes_turns": position.takes_turns,
        }
        return {
            **self._header,
            **settings,
            "epoch": position.epoch,
            "batches_done": json.dumps(done),
            "buffer_bytes": json.dumps(position.window._asdict()),
        }

    def load_worker(
        self, state: Mapping[str, Any], settings: Mapping[str, Any], own_shard: int
    ) -> WorkerPosition:
        self._check(state, settings, "batches_done")
        if _is_released(state):
            return _released_worker_position(state, self._stream, own_shard)
        window = WindowPlan(**json.loads(state["buffer_bytes"]))
        return WorkerPosition(state["epoch"], window=window, **json.loads(state["batches_done"]))

    @cached_property
    def _fingerprints(self) -> list[_Fingerprint]:
        return [_Fingerprint(*view.segment.fingerprint) for view in self._stream.row_source.views]

    @cached_property
    def _header(self) -> dict[str, Any]:
        """The keys that every state of this stream begins with."""
        datasets = json.dumps([each._asdict() for each in self._fingerprints])
        return {"version": _VERSION, **self._stream.identity, "dataset": datasets}

    def _check(self, state: Mapping[str, Any], settings: Mapping[str, Any], position: str) -> None:
        """Requires this stream's header, these settings, an epoch, and the key `position`."""
        if not isinstance(state, Mapping):
            raise TypeError(
                f"A state is the dict that state_dict gave, not {type(state).__name__}."
            )
        header = self._header
        if _is_released(state):
            header = _released_header(state["version"], self._stream, self._fingerprints)
        expected = {**header, **settings}
        for name in (*expected, "epoch", position):
            if name not in state:
                raise ValueError(f"This is not such a loader's state: it has no {name!r}.")
        for name, value in expected.items():
            if state[name] != value:
                raise ValueError(
                    f"{self._mismatch(name, state, value)}, or leave the state out and start its "
                    f"epoch afresh with set_epoch({state['epoch']})."
                )

    def _mismatch(self, name: str, state: Mapping[str, Any], ours: Any) -> str:
        """Says how a state differs from the loader in one key, and what to do about it."""
        saved = state[name]
        if name == "version":
            cure = "Upgrade daskload"
        elif name != "dataset":
            cure = "Make the loader as it was made then"
        elif state["version"] == 1:
            cure = _CURE_OF_VERSION_1
        else:
            then, now = _saved_fingerprints(state), self._fingerprints
            if len(then) == len(now) == 1 and "member" in then[0].size + now[0].size:
                return self._other_members(then[0].digest.split(","))
            cure = _cure_for_other_rows(then, now)
            saved, ours = _in_words(then), _in_words(now)
        return f"This state was saved with {name} {saved!r}, and the loader has {ours!r}. {cure}"

    def _other_members(self, saved_digests: list[str]) -> str:
        members = [segment for _, segment in self._stream.row_source.views[0].segment.members]
        change = "the last are gone" if len(saved_digests) > 1 else "one is no concatenation"
        for number, member in enumerate(members):
            _, digest = member.fingerprint
            if digest not in saved_digests:
                change = f"{member.name} was not among them"
                break
            if saved_digests[number : number + 1] != [digest]:
                change = f"{member.name} was member {saved_digests.index(digest)}"
                break
        return (
            f"This state was saved on a list of {len(saved_digests)} member(s), and the loader has "
            f"another, of {len(members)}: {change}. Open the members that it was saved on, in "
            "their order"
        )


def _saved_fingerprints(state: Mapping[str, Any]) -> list[_Fingerprint]:
    if _is_released(state):
        return _from_words(str(state["dataset"]))
    try:
        return [_Fingerprint(**each) for each in json.loads(state["dataset"])]
    except (ValueError, TypeError):
        raise ValueError(
            f"This state is damaged: its dataset is {state['dataset']!r}. Load an earlier one."
        ) from None


def _in_words(fingerprints: list[_Fingerprint]) -> str:
    return "+".join(f"{size} stored as {digest}" for size, digest in fingerprints)


def _cure_for_other_rows(then: list[_Fingerprint], now: list[_Fingerprint]) -> str:
    if sorted(then) == sorted(now):
        return "Give mix its datasets in the order that they had then"
    if any(each.size.endswith("rows of Parquet") for each in now):
        return (
            "Its files, or the keywords of open_parquet, are not the same. Open it as it was "
            "opened then, and if the table has grown, list the files or partitions that it had"
        )
    if [each.size for each in then] != [each.size for each in now]:
        return "These are other rows. Load it on the dataset that it came from"
    # A position counts rows through shuffled row groups, so other groups would repeat some rows.
    return (
        "The sizes agree, but the values, their order or the row groups differ. Copy the first "
        "dataset's folder, or write it again with the same source, seed, row_group_bytes and "
        "release"
    )


# States of earlier releases
# --------------------------
# In versions 1 and 2, an epoch without a shuffle was in stored order, no window was spread, and
# workers did not take turns. They also spell these keys otherwise:
#
#                  version 1       version 2
#   dataset        its id          "120 rows and 576 entries stored as f6c7a54c4c35e1c4"
#   progress       a dict          that dict as JSON
#   batches_done   3               "3 of share 1"
#   buffer_bytes   the keyword     the keyword

_CURE_OF_VERSION_1 = (
    "A state this old knows a dataset only by its id. Load it on a copy of that folder"
)


def _is_released(state: Mapping[str, Any]) -> bool:
    return state.get("version") in _RELEASED_VERSIONS


def _released_header(
    version: int, stream: Stream, fingerprints: list[_Fingerprint]
) -> dict[str, Any]:
    """Returns the header that such a release would have written for this stream."""
    header = {"version": version, **stream.identity, "shuffle": stream.shuffle is True}
    if version == 2:
        header["dataset"] = _in_words(fingerprints)
    return header


def _from_words(datasets: str) -> list[_Fingerprint]:
    split = (dataset.partition(" stored as ") for dataset in datasets.split("+"))
    return [_Fingerprint(size, digest) for size, _, digest in split]


def _released_progress(saved: str | dict[str, Any]) -> dict[str, Any]:
    progress = json.loads(saved) if isinstance(saved, str) else saved
    window = {"n_bytes": progress["window_bytes"]}
    return {**progress, "n_shards": progress["n_shares"], "window": window}


def _released_worker_position(
    state: Mapping[str, Any], stream: Stream, own_shard: int
) -> WorkerPosition:
    n_done, _, shard = str(state["batches_done"]).partition(" of share ")
    window = stream.worker_window(state["world_size"], WindowPlan(state["buffer_bytes"]))
    return WorkerPosition(
        state["epoch"], int(shard or own_shard), int(n_done), window, takes_turns=False
    )
