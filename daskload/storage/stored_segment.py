"""A stored dataset as a segment: its parts, and beside them any fields that were added later."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core import feature_table
from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, ROW_NAME
from daskload.core.digests import digest
from daskload.core.errors import DatasetError
from daskload.core.gather import take_rows
from daskload.core.grouped_order import GroupedOrder, StoredOrder
from daskload.core.names import Names
from daskload.core.packed_matrix import PackedMatrix
from daskload.core.row_set import RowSet
from daskload.core.rows import Column, Rows
from daskload.core.schema import MatrixType, Schema
from daskload.core.threads import in_parallel
from daskload.storage.location import Location
from daskload.storage.manifest import (
    CATEGORIES,
    MANIFEST_NAME,
    ORDER,
    Manifest,
    Part,
    categories_subject,
)
from daskload.storage.parts import Files, Parts
from daskload.storage.segment import Reader, Segment, SourceStamp
from daskload.storage.verify import refuse_stray_parts, verify_layer


class StoredSegment(Segment):
    manifest: Manifest

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.manifest, self.files = manifest, Files(folder, manifest.id)
        self.id, self.folder, self.name = manifest.id, folder, str(folder)
        self.n_source_rows = manifest.n_source_rows
        self.is_shuffled = manifest.order.seed is not None
        # One for each write. Where several hold a field, the last one's counts.
        self.layers = [
            Parts(self.files, write.schema, write.parts, manifest.version)
            for write in manifest.writes
        ]
        self._layer_of = {
            name: n for n, layer in enumerate(self.layers) for name in layer.schema.names
        }
        fields = Schema.of(field for layer in self.layers for field in layer.schema)
        self.schema = fields.only(sorted(fields.names, key=lambda name: name == ROW_NAME))
        first = self.layers[0]
        self.group_rows = first.group_rows
        self.group_bytes = 8 * self.group_rows + first.decoded_bytes(first.schema.names)
        if not first.is_format_1:
            self.longest_rows = np.array([group.longest_row for group in first.groups], np.int64)
        if manifest.group_field is not None:
            self.group_field = manifest.group_field
            self.n_groups = np.array([group.n_groups for group in first.groups], np.int64)
        self._categories: dict[str, pa.Array] = {}

    @classmethod
    def open(cls, folder: Location) -> StoredSegment:
        return cls(folder, Manifest.read(folder))

    def read(self, group: int, fields: Sequence[str], *, packed: bool = False) -> Rows:
        columns: dict[str, Column] = {}
        for layer, names in self._by_layer(fields):
            rows = layer.read(group, names, packed=packed)
            columns |= rows.columns
        return Rows(rows.ids, {name: columns[name] for name in fields})

    def reader(self, fields: Sequence[str], *, packed: bool = False) -> Reader:
        return lambda group: self.read(group, fields, packed=packed)

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix] | None:
        if not all(isinstance(self.schema[name], MatrixType) for name in fields):
            return None
        found: dict[str, PackedMatrix] = {}
        for layer, names in self._by_layer(fields):
            found |= layer.mapped(group, names)
        return {name: found[name] for name in fields} if len(found) == len(fields) else None

    def pick(self, group: int, places: Array, ids: Array, fields: Sequence[str]) -> Rows | None:
        if not self.folder.is_local:  # a request would cost more than the bytes that it saves
            return None
        found: dict[str, Column] = {}
        for layer, names in self._by_layer(fields):
            found |= layer.pick(group, places, names)
        rest = [name for name in fields if name not in found]
        if found and rest:
            found |= take_rows(self.read(group, rest, packed=True), places).columns
        return Rows(ids, {name: found[name] for name in fields}) if found else None

    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        return sum(layer.stored_bytes(group, names) for layer, names in self._by_layer(fields))

    def row_bytes(self, group: int) -> tuple[Array, Array]:
        return self.layers[0].row_bytes(group)

    @property
    def is_in_source_order(self) -> bool:
        return self.manifest.order.kind == "identity"

    def group_sizes(self, row_group: int) -> Array:
        return self.layers[0].group_sizes(row_group)

    def n_items(self, field: str, groups: Sequence[int]) -> int:
        return int(self.layers[self._layer_of[field]].n_items(field)[list(groups)].sum())

    def added_bytes(self, fields: Sequence[str]) -> Array:
        added = (pair for pair in self._by_layer(fields) if pair[0] is not self.layers[0])
        return sum((layer.decoded_bytes(names) for layer, names in added), 0 * self.group_rows)

    def version_of(self, fields: Sequence[str]) -> str:
        added = sorted({self._layer_of[name] for name in fields} - {0})
        return "".join(f"+{self.manifest.writes[number].id}" for number in added)

    def categories(self, field: str) -> pa.Array:
        if field not in self._categories:
            self._categories |= self._read_categories(field)
        return self._categories[field]

    def categories_digest(self, field: str) -> int | None:
        side_files = self.manifest.writes[self._layer_of[field]].side_files
        side = side_files.get(categories_subject(field))
        return side.crc32 if side else None

    def _read_categories(self, field: str) -> dict[str, pa.Array]:
        """Reads a field's list. Up to format 2, those of the same write come with it."""
        number = self._layer_of[field]
        side_files = self.manifest.writes[number].side_files
        if CATEGORIES not in side_files:
            return {field: self.files.read_side_file(side_files[categories_subject(field)]).strings}
        lists = self.files.read_side_file(side_files[CATEGORIES])
        return {
            n: Names.of(texts).strings for n, texts in lists.items() if self._layer_of[n] == number
        }

    def narrowed(self, groups: Iterable[int], fields: Sequence[str]) -> StoredSegment:
        groups = list(groups)
        first, *added = ([layer.part_with(group) for group in groups] for layer in self.layers)
        pairs = zip(self.manifest.additions, added, strict=True)
        additions = [replace(addition, parts=parts, origin={}) for addition, parts in pairs]
        manifest = replace(self.manifest, parts=first, additions=additions, origin={})
        return StoredSegment(self.folder, manifest)

    @cached_property
    def order(self) -> StoredOrder:
        """Maps rows to positions. An order by groups is a table, which is read when first used."""
        if self.group_field is None:
            return self.manifest.order
        order: GroupedOrder = self.side_file(ORDER)
        return order

    def positions(self, source_rows: Array) -> Array:
        return self.order.positions(source_rows, self.n_source_rows)

    def side_file(self, subject: str) -> Any:
        side = self.manifest.side_files.get(subject)
        return self.files.read_side_file(side) if side else None

    @property
    def recipe(self) -> Mapping[str, Any]:
        origin = self.manifest.origin
        # Earlier releases stored none, but the options of a conversion are most of one.
        options = origin["options"] if "dtype" in origin["options"] else {}
        recipe: dict[str, Any] = origin.get("recipe", options)
        # A copy has its source's recipe, but may have other groups.
        recipe = {key: value for key, value in recipe.items() if key != "groups"}
        if self.group_field is not None:
            recipe["groups"] = self.group_field
        # A field that was replaced later is no longer what the source's column holds.
        fields = recipe.get("fields", {})
        replaced = {name: {"form": "file"} for name in fields if self._layer_of.get(name)}
        # A field that was added from tokens cannot be read again without knowing how they were cut.
        for number, addition in enumerate(self.manifest.additions, 1):
            for name, spec in addition.origin.get("options", {}).get("fields", {}).items():
                is_of_tokens = (
                    spec.get("form") in ("words", "hash", "sequence") or "min_count" in spec
                )
                if is_of_tokens and self._layer_of.get(name) == number:
                    replaced[name] = spec
        return recipe | {"fields": fields | replaced} if replaced else recipe

    @property
    def source_files(self) -> list[SourceStamp]:
        sources = [each for each in self.manifest.origin["sources"] if each["role"] == FEATURES]
        return [SourceStamp(each["name"], each["n_bytes"], each["version"]) for each in sources]

    @property
    def side_digests(self) -> Mapping[str, int]:
        return {subject: side.crc32 for subject, side in self.manifest.side_files.items()}

    def feature_table(self) -> pa.Table | None:
        text = self.side_file("feature_table")
        return None if text is None else feature_table.from_text(text)

    @property
    def folders(self) -> list[Location]:
        return [self.folder]

    @cached_property
    def row_set(self) -> RowSet:
        if self.manifest.n_rows == self.n_source_rows:
            return RowSet.everything(self.n_source_rows)
        return RowSet.from_text(self.side_file("rows"), self.n_source_rows)

    @property
    def fingerprint(self) -> tuple[str, str]:
        first = self.layers[0]
        matrices = [field for field in first.schema if isinstance(field.type, MatrixType)]
        # Checkpoints hold this digest, so it lists its keys, and a new one cannot change it.
        keys = "n_columns", "dtype", "has_values", "names_checksum"
        types = [{key: getattr(field.type, key) for key in keys} for field in matrices]
        contents = [types, [(group.n_rows, *group.crc32s) for group in first.groups]]
        n_entries = sum(first.n_items(field.name).sum() for field in matrices)
        return f"{self.n_rows} rows and {n_entries} entries", digest(json.dumps(contents))

    @property
    def n_file_bytes(self) -> int:
        return sum(part.n_bytes for part in self.manifest.all_parts)

    @property
    def landmarks(self) -> list[Location]:
        return [self.folder / MANIFEST_NAME]

    def verify(self, on_progress: Callable[[float], object]) -> None:
        if Manifest.read(self.folder).id != self.manifest.id:
            raise DatasetError(f"{self.folder} was replaced after it was opened; open it again.")
        self.check_sizes()
        for layer, write in zip(self.layers, self.manifest.writes, strict=True):
            for n_rows in verify_layer(self, write, layer):
                on_progress(n_rows / len(self.layers))
        self._verify_groups()
        refuse_stray_parts(self.folder, self.manifest)

    def check_sizes(self) -> None:
        """Checks that every part has its recorded size. It reads none of them."""

        def check(part: Part) -> None:
            with self.files.blaming(part.name):
                n_bytes = (self.folder / part.name).stamp().n_bytes
                if n_bytes != part.n_bytes:
                    raise ValueError(
                        f"it has {n_bytes:,} bytes, and was written with {part.n_bytes:,}"
                    )

        list(in_parallel(check, self.manifest.all_parts, self.default_threads))

    def _verify_groups(self) -> None:
        """Checks that the groups in each row group are those of the order, and are whole."""
        order = self.order
        if not isinstance(order, GroupedOrder):
            return
        first = self.layers[0]

        def check(row_group: int) -> tuple[int, int]:
            ids, _ = first.row_bytes(row_group)
            with self.files.blaming(first.part_with(row_group).name):
                groups = order.groups_at(self.positions(ids))
                sizes = np.unique(groups, return_counts=True)[1]
                if not np.array_equal(sizes, first.group_sizes(row_group)):
                    raise ValueError("its groups have other sizes than it states")
            return groups[0], groups[-1]

        ends = list(in_parallel(check, range(len(self.group_rows)), self.default_threads))
        if any(before[1] >= after[0] for before, after in pairwise(ends)):
            raise self.files.damage(MANIFEST_NAME, "a group spans two of its row groups")

    def _by_layer(self, fields: Sequence[str]) -> list[tuple[Parts, list[str]]]:
        held: dict[int, list[str]] = {} if fields else {0: []}
        for name in fields:
            held.setdefault(self._layer_of[name], []).append(name)
        return [(self.layers[number], held[number]) for number in sorted(held)]
