"""What a dataset's numbers stand for, without its rows. `comparison.py` compares two of these."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.segments.axis import Axis
from daskload.segments.builtin import FEATURES, LABELS
from daskload.segments.stored.manifest import field_as_json, field_from_json
from daskload.table.arrow import flat_array, large_strings, numpy_view
from daskload.table.left_out import hashes_of
from daskload.table.schema import Schema


class AppliedStep(NamedTuple):
    """A step that rows have been through, as far as it takes to tell it from another."""

    kind: str
    settings: dict[str, Any]
    state_checksum: int | None
    width: int | None  # of its input, if that is known
    knows_input: bool = True  # an earlier release did not record what that meant

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> AppliedStep:
        """From a step's JSON."""
        state = stored["state"]
        checksum = None if state is None else zlib.crc32(np.asarray(state, "<f8").tobytes())
        return cls(
            stored["kind"], stored["settings"], checksum, stored.get("width"), "input" in stored
        )


@dataclass(frozen=True, eq=False)
class Meaning:
    """The columns, categories and steps of some rows, and the keywords that made them.

    Attributes:
        name: What messages call its owner.
        schema: The fields, whose types name a vector's components and a matrix field's hash.
        labels: It has no columns if there are no labels.
        categories: For those fields that were asked for: their strings, or else their hashes.
        recipe: As docs/format.md lists it. Empty if it is not known.
    """

    name: str
    schema: Schema
    features: Axis
    labels: Axis
    steps: tuple[AppliedStep, ...] = ()
    categories: Mapping[str, pa.Array] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)

    def axis(self, matrix: str) -> Axis:
        return self.features if matrix == FEATURES else self.labels

    def with_axis(self, matrix: str, axis: Axis) -> Meaning:
        return replace(self, features=axis) if matrix == FEATURES else replace(self, labels=axis)

    def without_text(self) -> Meaning:
        """What fitted steps keep. Categories may be people's ids, and hashes do to compare them."""
        hashes = {name: flat_array(hashes_of(each)) for name, each in self.categories.items()}
        return replace(self, name="", categories=hashes, recipe={})

    def side_files(self, schema: Schema) -> dict[str, Any]:
        """Those that describe the features, and the labels if `schema` has them too."""
        contents = self.features.side_files("feature")
        if LABELS in schema and LABELS in self.schema:
            contents |= self.labels.side_files("label")
        return contents

    def to_json(self) -> dict[str, Any]:
        """Without the name, which may be an address."""
        return {
            "fields": list(map(field_as_json, self.schema)),
            "features": self.features.to_json(),
            "labels": self.labels.to_json(),
            "steps": [step._asdict() for step in self.steps],
            "categories": {name: _encoded(each) for name, each in self.categories.items()},
            "recipe": dict(self.recipe),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], name: str = "") -> Meaning:
        return cls(
            name,
            Schema.of(map(field_from_json, stored["fields"])),
            Axis.from_json(stored["features"]),
            Axis.from_json(stored["labels"]),
            tuple(AppliedStep(*map(step.get, AppliedStep._fields)) for step in stored["steps"]),
            {field: _decoded(each) for field, each in stored["categories"].items()},
            stored["recipe"],
        )


def _encoded(categories: pa.Array) -> list[str] | str:
    if categories.type == pa.uint64():
        return base64.b64encode(numpy_view(categories, "uint64").astype("<u8").tobytes()).decode()
    return list(categories.to_pylist())


def _decoded(stored: list[str] | str) -> pa.Array:
    if isinstance(stored, str):
        return flat_array(np.frombuffer(base64.b64decode(stored), "<u8"))
    return large_strings(list(map(str.encode, stored)))
