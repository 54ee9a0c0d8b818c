"""Parses dates and times that are written in a format of strptime's."""

import re
from datetime import datetime

import pyarrow as pa


def type_for(format: str) -> pa.DataType:
    """Gives the type that the same values would have in ISO 8601."""
    codes = set(re.findall("%(.)", format))
    if "z" in codes:
        return pa.timestamp("us", "UTC")
    return pa.timestamp("us") if codes & set("HIMSfcXTRr") else pa.date32()


def parse(texts: pa.Array, format: str) -> pa.Array:
    """Gives a null for each text that does not keep to the format."""
    import pyarrow.compute as pc  # slow to import

    type = type_for(format)
    parsed_type = pa.timestamp("us", getattr(type, "tz", None))
    found = pc.strptime(texts, format, "us", error_is_null=True).cast(parsed_type)
    # Arrow is quick, but it has no %f, reads 31 February as 3 March, and 26 as a whole year.
    # So Python decides wherever one of those may have happened.
    local = found.cast(pa.timestamp("us"))
    is_doubtful = pc.or_(pc.less_equal(pc.day(local), 3), pc.less(pc.year(local), 1000))
    is_doubtful = is_doubtful.fill_null(True)
    doubtful = texts.filter(is_doubtful).unique().drop_null()
    checked = pa.array([_parse_one(text, format) for text in doubtful.to_pylist()], parsed_type)
    return pc.if_else(is_doubtful, checked.take(pc.index_in(texts, doubtful)), found).cast(type)


def _parse_one(text: str, format: str) -> datetime | None:
    try:
        return datetime.strptime(text, format)
    except ValueError:
        return None
