"""Gathers the commands, and brings their errors to the terminal."""

import atexit
import gc
import re
from typing import Any

import click

import daskload
from daskload.cli.bench import bench
from daskload.cli.convert import convert
from daskload.cli.help import GroupedCommands, examples
from daskload.cli.inspect import info, report, verify
from daskload.cli.jobs import add_fields, export, save, transform
from daskload.cli.model import evaluate, predict, train

_KEYWORD = re.compile(r"\b([a-z_]+)=(True|False|None|\"\w+\"|\d+)?(?=[\s.,;)]|$)")


class _Commands(GroupedCommands):
    """Shows an error as a message, unless --traceback is given."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (daskload.DaskloadError, ValueError, ImportError) as error:
            if ctx.params["traceback"]:
                raise
            command = self.commands[ctx.invoked_subcommand or ""]
            message = str(error) + _as_flags(str(error), command)
            if not isinstance(error, daskload.DaskloadError):
                message += f"\nTo see where this arose: daskload --traceback {command.name} ..."
            raise click.ClickException(message) from None


def _as_flags(message: str, command: click.Command) -> str:
    """Spell the Python keywords that a message names as flags, on a line to add to it.

    The message itself is not rewritten, since it may quote input too.
    """
    options = {o.name: o for o in command.params if isinstance(o, click.Option)}
    flags = [
        _flag(options[name], value) for name, value in _KEYWORD.findall(message) if name in options
    ]
    if "fields={" in message and "fields" in options:
        flags.append("--field 'NAME={JSON}'")
    return f"\nOn the command line: {', '.join(dict.fromkeys(flags))}" if flags else ""


def _flag(option: click.Option, value: str) -> str:
    is_negated = value == "False" and bool(option.secondary_opts)
    name = option.secondary_opts[0] if is_negated else option.opts[0]
    value = value.strip('"')
    return name if option.is_flag or not value else f"{name} {value}"


@click.group(
    cls=_Commands,
    commands=[
        convert,
        add_fields,
        info,
        verify,
        report,
        transform,
        save,
        export,
        bench,
        train,
        evaluate,
        predict,
    ],
    epilog=examples(
        "daskload convert X.mtx data/train --labels Y.mtx",
        "daskload info data/train --stats",
        "daskload train data/train model.bin",
    ),
)
@click.version_option(daskload.__version__, prog_name="daskload")
@click.option("--traceback", is_flag=True, help="Show an error with its Python traceback.")
def main(traceback: bool) -> None:
    """Turn sparse matrices too large for memory into training batches.

    A DATASET is a folder or URL, or a glob of them in quotes, which is read as one.
    """
    # Exiting would spend a third of a second collecting Numba's and Dask's objects.
    atexit.register(gc.freeze)
