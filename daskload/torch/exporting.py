"""Lets `torch.export` take a `SparseBatch`, by telling torch which tensors one consists of."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from daskload.core.rows import Rows
from daskload.dataset.provenance import RowIdentity
from daskload.torch.batch import SparseBatch, assembled, columns_of
from daskload.torch.groups import BatchGroups
from daskload.torch.matrix import CsrTensors, arrays_of
from daskload.torch.sequences import SequenceTensors


@dataclass(frozen=True)
class _Form:
    """What a batch is besides its tensors. An exported model takes any batch of an equal form."""

    names: tuple[str, ...]
    widths: tuple[int | None, ...]  # None for a column that is no matrix
    cast_to: torch.dtype | None
    # No model reads these, so they have no say in which batches it takes.
    texts: Rows | None = field(default=None, compare=False, repr=False)
    missed_labels: CsrTensors | None = field(default=None, compare=False, repr=False)
    identities: tuple[RowIdentity, ...] = field(default=(), compare=False, repr=False)


def allow_exporting_with_batches() -> None:
    # This is the registry that torch.export asks for, though the module's name is private.
    with suppress(ImportError):
        from torch.utils._pytree import SequenceKey, register_pytree_node

        def flatten_with_keys(batch: SparseBatch) -> tuple[list[Any], _Form]:
            children, form = _flatten(batch)
            return [(SequenceKey(i), child) for i, child in enumerate(children)], form

        register_pytree_node(
            SparseBatch,
            _flatten,
            _unflatten,
            serialized_type_name="daskload.torch.SparseBatch",
            to_dumpable_context=_dump,
            from_dumpable_context=_load,
            flatten_with_keys_fn=flatten_with_keys,
        )


def _flatten(batch: SparseBatch) -> tuple[list[Any], _Form]:
    columns = columns_of(batch)
    children: list[Any] = [batch.row_ids, batch.dataset_ids, batch.weights]
    widths = []
    for column in columns.values():
        is_ragged = isinstance(column, CsrTensors | SequenceTensors)
        children.append(arrays_of(column) if column is not None and is_ragged else column)
        widths.append(column.n_columns if isinstance(column, CsrTensors) else None)
    if batch.group_offsets is not None:
        children.append(batch.group_offsets)
    unread = batch._texts, batch._missed_labels, batch._identities
    return children, _Form(tuple(columns), tuple(widths), batch._cast_to, *unread)


def _unflatten(children: Any, form: _Form) -> SparseBatch:
    row_ids, dataset_ids, weights, *tensors = children
    groups = BatchGroups(tensors.pop()) if len(tensors) > len(form.names) else None
    columns = {}
    for name, width, column in zip(form.names, form.widths, tensors, strict=True):
        if width is not None:
            column = CsrTensors._make([*column, width, -1])
        elif isinstance(column, tuple):
            column = SequenceTensors(*column)
        columns[name] = column
    unread = form.texts, form.missed_labels, form.identities
    return assembled(columns, row_ids, dataset_ids, weights, form.cast_to, *unread, groups)


def _dump(form: _Form) -> str:
    cast_to = None if form.cast_to is None else str(form.cast_to).removeprefix("torch.")
    return json.dumps([form.names, form.widths, cast_to])


def _load(text: str) -> _Form:
    names, widths, cast_to = json.loads(text)
    dtype = None if cast_to is None else getattr(torch, cast_to)
    return _Form(tuple(names), tuple(widths), dtype)
