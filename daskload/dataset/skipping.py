"""The row groups that a condition need not read, because their fields' bounds rule it out."""

import math
import re
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import and_
from typing import Any

import pyarrow as pa

from daskload.dataset.view import View
from daskload.segments.interface import Bounds

_MOST_CASES = 64  # for one group. Each float field doubles them, as it may hold NaN.


def groups_that_may_match(view: View, expression: Any, used: pa.Schema) -> list[int]:
    """`used` has the fields in the expression, with the types that it will meet."""
    by_field = [view.segment.bounds(name) for name in used.names]
    # Arrow's reasoning takes NaN for a large number.
    if not any(map(any, by_field)) or re.search(r"\bnan\b", str(expression)):
        return view.groups
    alike: dict[tuple[Bounds | None, ...], list[int]] = {}
    for group in view.groups:
        alike.setdefault(tuple(bounds[group] for bounds in by_field), []).append(group)
    cases = [(key, case) for key in alike for case in _cases(key, used)]
    possible = {cases[n][0] for n in _possible([case for _, case in cases], expression, used)}
    return sorted(group for key in possible for group in alike[key])


def _cases(bounds: Sequence[Bounds | None], used: pa.Schema) -> list[Any]:
    """Expressions, of which each row meets at least one."""
    import pyarrow.compute as pc  # slow to import

    choices = [[pc.scalar(True)]]
    for field, known in zip(used, bounds, strict=True):
        if known is None or math.prod(map(len, choices)) > _MOST_CASES // 2:
            continue
        column, (least, greatest, others) = pc.field(field.name), known
        choice = [
            column.is_null() if v is None else column == _scalar(v, field.type) for v in others
        ]
        if least is not None:
            low, high = _scalar(least, field.type), _scalar(greatest, field.type)
            # Both 0.0 and -0.0 lie within bounds of zero, and `isin` tells them apart.
            is_one = least == greatest and not (isinstance(least, float) and least == 0)
            choice.append(column == low if is_one else (column >= low) & (column <= high))
        choices.append(choice)
    return [reduce(and_, case) for case in product(*choices)]


def _scalar(value: Any, type: pa.DataType) -> pa.Scalar:
    if pa.types.is_temporal(type):
        return pa.array([value], f"int{type.bit_width}").view(type)[0]
    return pa.scalar(value, type)


def _possible(cases: list[Any], expression: Any, schema: pa.Schema) -> list[int]:
    """Arrow offers this reasoning only for a dataset's files, so each case poses as one."""
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    names = list(map(str, range(len(cases))))
    files = ds.FileSystemDataset.from_paths(
        names, schema, ds.ParquetFileFormat(), LocalFileSystem(), cases
    )
    try:
        return [int(file.path) for file in files.get_fragments(expression)]
    except pa.ArrowException:  # a bound may fail a cast that no row in use would
        return list(range(len(cases)))
