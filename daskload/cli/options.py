"""Defines the flags and the kinds of value that several commands share."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from daskload.formats.tables.field_specs import FORM_NAMES

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

_NUMBER_KEYS = ("ngrams", "min_count", "max_columns", "n_columns", "fill")
_KEYS = (*FORM_NAMES, *_NUMBER_KEYS, "values", "separator", "format")


def json_object(text: str, example: str = '{"anon": true}') -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):  # the text is not shown, as it may hold credentials
        raise click.BadParameter(f"give a JSON object, with double quotes, like '{example}'.")
    return value


def byte_size(text: str) -> int:
    """Read a size such as 64MiB or 2GB."""
    from dask.utils import parse_bytes

    return parse_bytes(text)


def column_names(text: str) -> Any:
    """Read a choice of columns. It is a list of names, some key=value pairs, or JSON.

    >>> column_names("a,b"), column_names("indices=a,values=b")
    (['a', 'b'], {'indices': 'a', 'values': 'b'})
    >>> column_names("words=title,abstract,ngrams=2"), column_names("indices=tags,separator=,")
    ({'words': ['title', 'abstract'], 'ngrams': 2}, {'indices': 'tags', 'separator': ','})
    >>> column_names('["a", {"hash": "b", "n_columns": 8}]'), column_names("[]")
    (['a', {'hash': 'b', 'n_columns': 8}], [])
    """
    if text.startswith(('{"', '["', "[{", "[]")):
        return json.loads(text)
    before, *pairs = re.split(rf"(?:^|,)({'|'.join(_KEYS)})=", text)
    if before or not pairs:
        return text.split(",") if text else []
    if len(set(pairs[::2])) < len(pairs) // 2:
        raise click.BadParameter("a key is given twice. For several items, repeat the flag.")
    return {key: _value(key, value) for key, value in zip(pairs[::2], pairs[1::2], strict=True)}


def side_by_side(context: Any, parameter: Any, texts: tuple[str, ...]) -> Any:
    """Read the values of a repeated --columns as one list.

    >>> side_by_side(None, None, ("a,b", "words=c"))
    ['a', 'b', {'words': 'c'}]
    """
    try:
        choices = [column_names(text) for text in texts]
    except ValueError as error:
        raise click.BadParameter(f"that is not valid JSON: {error}.") from None
    if len(choices) < 2:
        return choices[0] if choices else None
    return [item for each in choices for item in (each if isinstance(each, list) else [each])]


def _value(key: str, text: str) -> Any:
    if key in _NUMBER_KEYS:
        try:
            return json.loads(text)
        except ValueError:
            raise click.BadParameter(f"{key} is a number, not {text!r}.") from None
    if key == "separator":
        return text.replace(r"\t", "\t")
    return text.split(",") if key in ("words", "hash", "dense") and "," in text else text


def field_specs(context: Any, parameter: Any, texts: tuple[str, ...]) -> dict[str, Any] | None:
    """Read the values of --field as `fields=`.

    >>> field_specs(None, None, ("a", "b=obsm/b", "c=x,y", "d=text=x", 'e={"number": "x"}'))
    {'a': 'a', 'b': 'obsm/b', 'c': ['x', 'y'], 'd': {'text': 'x'}, 'e': {'number': 'x'}}
    """
    specs: dict[str, Any] = {}
    for name, has_spec, text in (text.partition("=") for text in texts):
        if name in specs:
            raise click.BadParameter(f"{name!r} is named twice.")
        if "," in name and not has_spec:
            raise click.BadParameter(
                f"repeat the flag for each field, or write NAME={name} for a vector."
            )
        if text.startswith("{"):
            specs[name] = json_object(text, '{"number": "age", "fill": 0}')
        elif "," in text or "=" in text:
            specs[name] = column_names(text)
        else:
            specs[name] = text if has_spec else name
    return specs or None


def together(*decorators: Callable[[Any], Any]) -> Callable[[Decorated], Decorated]:
    """Combine several options in one decorator."""

    def decorate(command: Decorated) -> Decorated:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


storage_options = click.option(
    "--storage-options", type=json_object, metavar="JSON", help="fsspec options for the dataset."
)
source_options = click.option(
    "--source-options", type=json_object, metavar="JSON", help="fsspec options for the sources."
)
fields = click.option(
    "--field",
    "fields",
    multiple=True,
    callback=field_specs,
    metavar="NAME[=SPEC]",
    help="A column to keep as a field; or NAME=COLUMN, NAME=A,B, NAME=text=COLUMN or NAME=JSON. "
    "Repeat for several. In convert, '*' keeps all others.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
progress = click.option(
    "--progress/--no-progress", default=None, help="Show progress.  [default: on a terminal]"
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what is at DEST.")
scratch = click.option("--scratch", metavar="FOLDER", help="Where temporary files go.")
order = together(
    click.option(
        "--groups", metavar="FIELD", help="Store the rows that share this field's value together."
    ),
    click.option(
        "--no-groups", is_flag=True, help="Do not take over the groups of another dataset."
    ),
    click.option("--shuffle/--no-shuffle", default=True, help="Store the rows in a random order."),
    click.option(
        "--seed",
        type=click.IntRange(0),
        default=0,
        show_default=True,
        help="Chooses the random order.",
    ),
)
part_sizes = together(
    click.option(
        "--part-bytes",
        type=byte_size,
        metavar="SIZE",
        help="How much one task sorts into a Parquet file.",
    ),
    click.option(
        "--row-group-bytes", type=byte_size, metavar="SIZE", help="What a loader reads at once."
    ),
)


def settle_groups(keywords: dict[str, Any]) -> None:
    """Turn --no-groups into `groups=False`."""
    if keywords.pop("no_groups"):
        if keywords["groups"]:
            raise click.UsageError("Give either --groups or --no-groups.")
        keywords["groups"] = False


def print_fields(fields: dict[str, str]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        click.echo(f"{name:<{width}}  {value}")
