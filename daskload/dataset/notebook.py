"""A dataset at a glance. No row is read."""

from collections.abc import Mapping, Sequence

from daskload.dataset.fields import FieldInfo
from daskload.dataset.view import View
from daskload.segments.builtin import FEATURES, label_type
from daskload.step_kinds.base import Step
from daskload.support.arrays import readable_bytes
from daskload.support.html_card import card


def as_html(view: View, fields: Mapping[str, FieldInfo], steps: Sequence[Step]) -> str:
    segment = view.segment
    features, labels = segment.schema.matrix(FEATURES), label_type(segment.schema)
    facts = {
        "address": segment.name,
        "rows": f"{view.n_rows:,}" + ("" if view.is_whole else f" of {segment.n_rows:,}"),
        "features": f"{features.n_columns:,}, {features.dtype}",
        "labels": f"{labels.n_columns:,}" if labels else "none",
        "size": f"{readable_bytes(segment.n_file_bytes)} stored"
        + ("" if view.is_whole else ", for all its rows"),
    }
    sections = {
        "Fields": {name: str(field) for name, field in fields.items()},
        "Steps": {str(number): repr(step) for number, step in enumerate(steps, 1)},
        "Members": members_of(view),
    }
    return card("daskload.Dataset" + ("" if view.is_whole else " (a view)"), facts, sections)


def members_of(view: View) -> dict[str, str]:
    """A concatenation's, by their number."""
    if view.segment.members[0].segment is view.segment:
        return {}
    return {
        str(number): f"{member.segment.name}: {member.n_rows:,} rows"
        for number, (_, member) in enumerate(view.members)
    }
