"""The task that turns a run of buckets into one part."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.errors import InputError
from daskload.core.rows import Csr, MatrixType, Rows
from daskload.formats.common.base import FEATURES, LABELS, NAMES
from daskload.formats.common.names import unpack_names
from daskload.formats.common.numbers import explain_value_fault, value_rule
from daskload.preprocess.plan import Buckets
from daskload.preprocess.sorting import emit_rows, gather_rows
from daskload.preprocess.spill import Spiller
from daskload.store.manifest import Part, RowOrder
from daskload.store.writer import write_part


@dataclass(frozen=True, slots=True)
class Target:
    """What all the parts of a dataset have in common."""

    source_name: str
    n_rows: int
    order: RowOrder
    types: Mapping[str, MatrixType]
    is_whole: bool
    row_group_bytes: int


@dataclass(frozen=True, slots=True)
class Assemble:
    number: int
    buckets: Buckets
    target: Target
    spiller: Spiller

    def __call__(self) -> Part:
        target = self.target
        ids = target.order.source_rows(np.arange(*self.buckets.edges[[0, -1]]), target.n_rows)
        matrices = {role: self._matrix(role, ids) for role in target.types}
        rows = Rows(ids, matrices[FEATURES], matrices.get(LABELS))
        names = unpack_names(matrices[NAMES]) if NAMES in matrices else None
        return write_part(self.spiller.run, self.number, rows, names, target.row_group_bytes)

    def _matrix(self, role: str, ids: Array) -> Csr:
        """Sort a bucket at a time, which keeps the scattered writes in the processor's cache."""
        slices, edges, type = self.buckets.slices[role], self.buckets.edges, self.target.types[role]
        records = self.spiller.read(slices)
        # Where each bucket starts within each slice, now that the slices lie end to end.
        cuts = (slices.offsets - slices.offsets[:, :1] + offsets_of(slices.lengths)[:-1, None]).T
        cuts, n_records = np.ascontiguousarray(cuts), len(records)
        largest_bucket = int(np.diff(cuts.sum(axis=1)).max())
        entries, spare = (pooled(2 * largest_bucket, np.int64) for _ in range(2))
        offsets = np.zeros(len(ids) + 1, np.int64)
        indices = pooled(n_records, type.index_dtype)
        values = pooled(n_records * type.has_values, type.dtype)
        rule = value_rule(type.dtype, is_whole=self.target.is_whole and role == FEATURES)
        bits, mask, has_values = (
            slices.type.column_bits,
            slices.type.key_mask,
            slices.type.has_values,
        )
        for bucket, first in enumerate(edges[:-1].tolist()):
            ends = np.zeros(edges[bucket + 1] - first, np.int64)
            gather_rows(records, cuts[bucket], cuts[bucket + 1], first, bits, mask, ends, entries)
            own = offsets[first - edges[0] :]
            fault, row, column = emit_rows(
                entries, ends, spare, has_values, rule, role == LABELS, own, indices, values
            )
            if fault:
                source_row = ids[first - edges[0] + row] + 1
                raise InputError(
                    f"{self.target.source_name}: the {role} at row {source_row}, "
                    f"column {column + 1} (counting from 1) are given more than once, and their "
                    f"sum cannot be stored. {explain_value_fault(fault, type.dtype)}"
                )
        kept = slice(offsets[-1])
        return Csr(type, offsets, indices[kept], values[kept] if type.has_values else None)
