"""Defines the flags and the kinds of value that several commands share."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

from daskload.formats.tables.field_specs import FORM_NAMES

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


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


def column_names(text: str, *more_keys: str) -> Any:
    """Read a choice of columns.

    >>> column_names("a,b"), column_names("indices=a,values=b")
    (['a', 'b'], {'indices': 'a', 'values': 'b'})
    >>> column_names('["a", {"hash": "b", "n_columns": 8}]')
    ['a', {'hash': 'b', 'n_columns': 8}]
    """
    if text.startswith(('{"', '["', "[{")):
        return json.loads(text)
    pairs = [item.partition("=") for item in text.split(",")]
    if all(kind in ("indices", "values", "dense", *more_keys) and name for kind, _, name in pairs):
        return {kind: name for kind, _, name in pairs}
    return text.split(",")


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
            specs[name] = column_names(text, *FORM_NAMES, "format")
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
    "Repeat for several.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
progress = click.option(
    "--progress/--no-progress", default=None, help="Show progress.  [default: on a terminal]"
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what is at DEST.")
scratch = click.option("--scratch", metavar="FOLDER", help="Where temporary files go.")
order = together(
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


def print_fields(fields: dict[str, str]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        click.echo(f"{name:<{width}}  {value}")
