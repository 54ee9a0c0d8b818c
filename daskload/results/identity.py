"""Keeps one dataset's batches and results from being taken for another's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskload.segments.interface import Segment
from daskload.segments.row_identity import (
    IDENTITY_KEY,
    RowIdentity,
    growing_identities,
    identity_of,
)
from daskload.sources.fields.table import SOURCE_ROWS_KEY
from daskload.support.errors import InputError


def as_metadata(segment: Segment) -> dict[bytes, str]:
    """Says in a result's files which dataset their row ids belong to."""
    identity = identity_of(segment)
    return {SOURCE_ROWS_KEY: str(identity.n_source_rows), IDENTITY_KEY: identity.to_json()}


class BatchCheck:
    """Refuses batches whose row ids stand for other rows than a segment's."""

    def __init__(self, segment: Segment) -> None:
        self._name = segment.name
        # Members at a concatenation's end change no earlier id, so it takes batches from before.
        identities = growing_identities(segment, with_contents=False)
        self._by_size = {identity.n_source_rows: identity for identity in identities}
        self._whole = identities[-1]

    def refuse_others(self, rows: Any) -> None:
        """Bare row ids pass, and so does a batch that no loader made."""
        identities: Sequence[RowIdentity] = getattr(rows, "_identities", ())
        others = [number for number, each in enumerate(identities) if not self._is_ours(each)]
        if not others:
            return
        if len(identities) == 1:
            raise InputError(
                f"This batch is of another dataset than {self._name}, which this ResultWriter was "
                f"given{self._difference(identities[0])}. Give it the dataset or view that the "
                "loader has. If the row ids do hold in both, pass batch.row_ids to add."
            )
        present = np.intersect1d(np.asarray(rows.dataset_ids), others)
        if len(present):
            raise InputError(
                f"This batch has rows of dataset {present[0]} of a mixture, which is another than "
                f"{self._name}. Load each dataset by itself, with a ResultWriter of its own; or "
                "give both the loader and the writer their daskload.concat."
            )

    def _is_ours(self, identity: RowIdentity) -> bool:
        ours = self._by_size.get(identity.n_source_rows)
        return ours is not None and ours.matches(identity)

    def _difference(self, theirs: RowIdentity) -> str:
        if theirs.is_reordering_of(self._whole):
            return ": it has the same members in another order"
        return ""
