"""Defines the batch of SciPy and NumPy arrays that `daskload.batches` and an `Encoder` give."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from daskload.core import padding
from daskload.core.arrays import Array
from daskload.core.builtin_fields import MISSED_LABELS
from daskload.core.rows import Sequences
from daskload.dataset.provenance import RowIdentity

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Fixed(NamedTuple):
    """A batch's features, padded with entries of 0 and with empty rows."""

    indices: Array
    values: Array
    offsets: Array


@dataclass(frozen=True, slots=True, eq=False)
class ScipyBatch:
    """A batch from `daskload.batches` or an `Encoder`. It also unpacks as `X, Y`.

    Attributes:
        features: A SciPy CSR array of shape (rows, n_features).
        labels: The same for the labels; None if there are none.
        row_ids: The id of each row.
        dataset_ids: Which of a mixture's datasets each row is from; else zeros.
        weights: A factor for each row's loss that undoes weighted sampling; else ones.
        fields: The other fields by name, as NumPy or SciPy arrays. A field of sequences has
            `values` and `offsets`.
        fixed: With `fixed_shapes=True`, the features' padded `indices`, `values` and `offsets`.
        group_offsets: With `groups=`, where each group's rows start, and where the last end.
    """

    features: csr_array[Any]
    labels: csr_array[Any] | None
    row_ids: Array
    dataset_ids: Array
    weights: Array
    fields: Mapping[str, Any] = field(default_factory=dict)
    fixed: Fixed | None = None
    group_offsets: Array | None = None
    _missed_labels: csr_array[Any] | None = field(default=None, repr=False)
    _identities: tuple[RowIdentity, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.labels is not None and self._missed_labels is not None:
            # So the metrics find them also when they are given only the `Y` of `X, Y`.
            setattr(self.labels, MISSED_LABELS, self._missed_labels)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.features, self.labels))

    def padded(
        self, name: str, length: int | None = None, *, keep: Literal["last", "first"] = "last"
    ) -> tuple[Array, Array]:
        """Gives a field of sequences as `(values, mask)`, each of shape (rows, length).

        The mask is true for a row's items, and the values hold 0 elsewhere.

        Args:
            name: The field.
            length: The length to pad or cut to; by default, that of the batch's longest row.
            keep: With "last", a long row keeps its last items and a short one is padded before
                them, so `values[:, -1]` has each row's latest. With "first", a long row keeps its
                first items and a short one is padded after them.
        """
        length = padding.checked_length(length, keep)
        sequences = self.fields.get(name)
        if not isinstance(sequences, Sequences):
            raise padding.no_sequence(name, self.fields)
        if length is None:
            length = int(np.diff(sequences.offsets).max(initial=0))
        return padding.padded(*sequences, length, keeps_last=keep == "last")
