"""Lets the ranks of one attempt find each other, by hidden files in the destination alone.

Rank 0 leads. Each other rank, a follower, has a random name for its files:

    hello ─► rank 0's welcome, which names the run ─► report ─► removed, or rank 0's failure

A follower reports its rows only once it is welcomed, so it was alive in this attempt. A new leader
first removes every follower that an earlier one had met. One of those that is still running then
finds its hello gone, and stops.

A rank may also fail, and start again, before another has come. So each process counts its
attempts, and meets only those at the same count. The one exception is a follower that was met
before, and is at its first attempt again: it has been restarted, and has lost its count.
"""

from __future__ import annotations

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from daskload.core.errors import DatasetError
from daskload.loading.options import process_group
from daskload.storage.commit import new_token
from daskload.storage.filesystems.base import final_name
from daskload.storage.location import Location, remove_all

Found = TypeVar("Found")

_PREFIX = "_daskload_rank-"
_HELLO, _WELCOME, _REPORT, _GAVE_UP, _FAILURE = "hello", "welcome", "report", "gave-up", "failure"
_LONGEST_PAUSE_SECONDS = 2
_START_ANEW = "restart all ranks, or give them a new destination."


@dataclass
class Attempts:
    """What one rank of this process has tried at one destination."""

    count: int = 0
    ranks_met: set[int] = field(default_factory=set)

    def note_success(self) -> None:
        """Starts the count anew, unless the ranks were launched together and so stay the same."""
        if not (process_group() or "TORCHELASTIC_RUN_ID" in os.environ):
            self.count, self.ranks_met = 0, set()


_attempts = defaultdict[tuple[str, int], Attempts](Attempts)  # by destination and rank


def count_attempt(folder: Location, rank: int, world_size: int) -> Attempts:
    # A process that writes alone has nobody to keep in step with.
    attempts = _attempts[folder.place, rank] if world_size > 1 else Attempts()
    attempts.count += 1
    return attempts


def _rank_and_attempt(follower: str) -> tuple[int, int]:
    rank, attempt, _ = follower.removeprefix(_PREFIX).split("-")
    return int(rank), int(attempt)


class _Meeting:
    def __init__(self, folder: Location, timeout: float, attempts: Attempts) -> None:
        self._folder = folder
        self._timeout = timeout
        self._attempt = attempts.count

    def _listed(self) -> dict[str, set[str]]:
        """List the kinds of file that each follower has."""
        found = defaultdict(set)
        for name in (name for name in self._folder.names() if name.startswith(_PREFIX)):
            follower, _, kind = name.partition(".")
            found[follower].add(kind)
        return found

    def _file(self, follower: str, kind: str) -> Location:
        return self._folder / f"{follower}.{kind}"

    def _remove(self, followers: dict[str, set[str]]) -> None:
        """Remove followers' files. Hellos go last, as that tells a follower that all is over."""
        files = [(name, kind) for name, kinds in followers.items() for kind in kinds]
        remove_all([self._file(*file) for file in files if file[1] != _HELLO])
        remove_all([self._file(*file) for file in files if file[1] == _HELLO])

    def _wait(self, look: Callable[[], Found | None], awaited: Callable[[], str]) -> Found:
        """Call `look` until it finds something. `awaited` names that in the timeout's error."""
        started = time.monotonic()
        while True:
            found = look()
            if found is not None:
                return found
            waited = time.monotonic() - started
            if waited > self._timeout:
                raise DatasetError(
                    f"The result in {self._folder} has waited {self._timeout:g} s for {awaited()}. "
                    "See whether that failed, or lacks a ResultWriter on the same storage. If it "
                    "is only slow, raise timeout; if this process writes alone, pass world_size=1. "
                    f"This is attempt {self._attempt} of this process; if another rank has made "
                    f"more or fewer, {_START_ANEW}"
                )
            time.sleep(min(0.01 + waited / 10, _LONGEST_PAUSE_SECONDS))


class Leader(_Meeting):
    def __init__(
        self, folder: Location, timeout: float, attempts: Attempts, world_size: int, run: str
    ) -> None:
        super().__init__(folder, timeout, attempts)
        self._world_size = world_size
        self._run = run
        self._ranks_met = attempts.ranks_met
        self._ranks_met_before = set(attempts.ranks_met)
        self._restarted: set[str] = set()
        self._remove({name: kinds for name, kinds in self._listed().items() if kinds != {_HELLO}})
        self._started = time.monotonic()
        self._next_look = 0 if world_size > 1 else math.inf

    def welcome_newcomers(self, *, now: bool = False) -> None:
        """Welcome new followers. It is called for each batch, and looks ever more rarely."""
        age = time.monotonic() - self._started
        if now or age >= self._next_look:
            self._look()
            self._next_look = 1.5 * age

    def reports(self) -> Iterator[Any]:
        """Wait for every follower's report, and then read one at a time, by rank."""
        absent = list(range(1, self._world_size))

        def all_reported() -> list[str] | None:
            names = self._look()
            absent[:] = (rank for rank in range(1, self._world_size) if rank not in names)
            return None if absent else [names[rank] for rank in sorted(names)]

        names = self._wait(all_reported, lambda: f"rank {absent!s:.80}") if absent else []
        return (json.loads(self._file(name, _REPORT).read()) for name in names)

    def remove_half_written(self) -> None:
        """Removes what killed ranks were writing. Once all have reported, no live one writes."""
        names = (name for name in self._folder.names() if not name.startswith(_PREFIX))
        remove_all([self._folder / name for name in names if final_name(name).startswith(_PREFIX)])

    def dismiss(self, failure: str | None) -> None:
        """Let the followers go, once the result is committed or has failed."""
        followers = self._listed()
        if failure is not None:
            followers = {name: kinds for name, kinds in followers.items() if self._is_ours(name)}
            # Any other hello of a rank that gave up is for its next attempt.
            gone = {_rank_and_attempt(n) for n, kinds in followers.items() if _GAVE_UP in kinds}
            for name in (name for name in followers if _rank_and_attempt(name) not in gone):
                self._file(name, _FAILURE).write(failure.encode())
            followers = {name: kinds for name, kinds in followers.items() if _GAVE_UP in kinds}
        self._remove(followers)

    def _look(self) -> dict[int, str]:
        """Answer new followers, and return those that have reported, by rank."""
        reported = {}
        followers = self._listed()
        for name in sorted(followers, key=lambda name: _GAVE_UP not in followers[name]):
            kinds = followers[name]
            rank, attempt = _rank_and_attempt(name)
            if attempt == 1 and rank in self._ranks_met_before and kinds == {_HELLO}:
                self._restarted.add(name)
            if not self._is_ours(name):
                if attempt < self._attempt and kinds == {_HELLO}:
                    reason = (
                        f"it has gone on to write this result anew. Try again; or {_START_ANEW}"
                    )
                    self._file(name, _FAILURE).write(reason.encode())
                continue
            if _GAVE_UP in kinds:
                reason = self._file(name, _GAVE_UP).read().decode()
                raise DatasetError(f"No result is written, as rank {rank} failed: {reason}")
            if kinds == {_HELLO}:
                self._file(name, _WELCOME).write(self._run.encode())
                self._ranks_met.add(rank)
            elif kinds == {_HELLO, _WELCOME, _REPORT}:
                reported[rank] = name
        return reported

    def _is_ours(self, follower: str) -> bool:
        return _rank_and_attempt(follower)[1] == self._attempt or follower in self._restarted


class Follower(_Meeting):
    def __init__(self, folder: Location, timeout: float, attempts: Attempts, rank: int) -> None:
        super().__init__(folder, timeout, attempts)
        mine = f"{_PREFIX}{rank}-"
        self._name = f"{mine}{self._attempt}-{new_token()}"
        folder.make_folder()
        listed = self._listed().items()  # rank 0 may not have read yet that one gave up
        self._remove(
            {n: kinds for n, kinds in listed if n.startswith(mine) and _GAVE_UP not in kinds}
        )
        self._file(self._name, _HELLO).write(b"hello")

    def run(self) -> str:
        """Wait for the leader's welcome, and return the id of its run."""

        def look() -> str | None:
            kinds = self._own()
            if _HELLO not in kinds:
                raise self.replaced()
            return self._file(self._name, _WELCOME).read().decode() if _WELCOME in kinds else None

        return self._wait(look, lambda: "rank 0")

    def report(self, content: Any) -> None:
        """Report, and wait until the leader has finished or another has come."""
        self._file(self._name, _REPORT).write(json.dumps(content).encode())
        self._wait(lambda: None if _HELLO in self._own() else True, lambda: "rank 0 to commit it")

    def give_up(self, reason: str) -> None:
        kinds = self._listed()[self._name]
        if _HELLO in kinds and _FAILURE not in kinds:
            self._file(self._name, _GAVE_UP).write(reason.encode())
        self._remove({self._name: kinds})

    def replaced(self) -> DatasetError:
        return DatasetError(
            f"Another writer has started on {self._folder}, so this rank's results do not count. "
            "Let one job finish, or give each its own destination."
        )

    def _own(self) -> set[str]:
        """List this follower's kinds of file. Raises if the leader has failed."""
        kinds = self._listed()[self._name]
        if _FAILURE in kinds:
            reason = self._file(self._name, _FAILURE).read().decode()
            raise DatasetError(f"No result is written, as rank 0 failed: {reason}")
        return kinds
