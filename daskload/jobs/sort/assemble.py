"""The task that turns a run of buckets into one part."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from daskload.support.arrays import Array, offsets_of, pooled
from daskload.support.errors import InputError
from daskload.table.rows import Csr, MatrixType, Rows
from daskload.sources.interface import FEATURES, LABELS, NAMES
from daskload.sources.names import unpack_names
from daskload.sources.text.numbers import as_values, explain_value_fault, value_rule
from daskload.jobs.sort.plan import Buckets
from daskload.jobs.sort.kernels import gather_rows, tidy_rows
from daskload.jobs.sort.spill import Spiller
from daskload.segments.stored.manifest import Part, RowOrder
from daskload.segments.stored.writer import write_part


@dataclass(frozen=True, slots=True)
class Target:
    """What all the parts of a dataset have in common."""

    source_name: str
    n_rows: int
    order: RowOrder
    types: Mapping[str, MatrixType]
    whole_roles: frozenset[str]  # the matrices declared to hold integers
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
        cuts, rows = np.ascontiguousarray(cuts), (edges - edges[0]).tolist()
        largest_bucket = int(np.diff(cuts.sum(axis=1)).max())
        keys, words, spare_keys, spare_words = (pooled(largest_bucket, np.int64) for _ in range(4))
        offsets = np.zeros(len(ids) + 1, np.int64)
        indices = pooled(len(records), type.index_dtype)
        values = pooled(len(records) * type.has_values, type.dtype)
        rule = value_rule(type.dtype, is_whole=role in self.target.whole_roles)
        bits, key_mask = slices.type.column_bits, slices.type.key_mask
        for bucket, first in enumerate(edges[:-1].tolist()):
            ends = offsets[rows[bucket] + 1 : rows[bucket + 1] + 1]
            gather_rows(
                records, cuts[bucket], cuts[bucket + 1], first, bits, key_mask, ends, keys, words
            )
            fault, key = tidy_rows(
                ends,
                keys,
                words,
                spare_keys,
                spare_words,
                slices.type.has_values,
                rule,
                role == LABELS,
            )
            if fault:
                row, column = divmod(key, 1 << bits)
                raise self._unsummable(role, ids[rows[bucket] + row], column, fault)
            start, n_kept = offsets[rows[bucket]], ends[-1]
            own = slice(start, start + n_kept)
            np.bitwise_and(keys[:n_kept], (1 << bits) - 1, out=indices[own], casting="unsafe")
            if type.has_values:
                with np.errstate(all="ignore"):  # a value may round to zero
                    values[own] = as_values(words[:n_kept], type.dtype)
            ends += start
        kept = slice(offsets[-1])
        return Csr(type, offsets, indices[kept], values[kept] if type.has_values else None)

    def _unsummable(self, role: str, row: int, column: int, fault: int) -> InputError:
        return InputError(
            f"{self.target.source_name}: the {role} at row {row + 1}, column {column + 1} "
            "(counting from 1) are given more than once, and their sum cannot be stored. "
            + explain_value_fault(fault, self.target.types[role].dtype, is_labels=role == LABELS)
        )
