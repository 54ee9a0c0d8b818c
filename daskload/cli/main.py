"""The command group, and how errors reach the terminal."""

import atexit
import gc
import re
from typing import Any

import click

import daskload
from daskload.cli.bench import bench
from daskload.cli.convert import convert
from daskload.cli.inspect import info, report, verify
from daskload.cli.jobs import add_fields, export, save, transform

_KEYWORD = re.compile(r"\b([a-z_]+)=(True|False|None|\"\w+\"|\d+)?(?=[\s.,;)]|$)")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if "unexpected extra argument" in error.message:
                cure = "If the shell expanded a glob, put it in quotes."
                raise click.UsageError(f"{error.message}. {cure}", error.ctx) from None
            raise
        except (daskload.DaskloadError, ValueError, ImportError) as error:
            if ctx.params["traceback"]:
                raise
            command = self.commands[ctx.invoked_subcommand or ""]
            message = str(error) + _as_flags(str(error), command)
            if not isinstance(error, daskload.DaskloadError):
                message += f"\nTo see where this arose: daskload --traceback {command.name} ..."
            raise click.ClickException(message) from None


def _as_flags(message: str, command: click.Command) -> str:
    """Messages name Python keywords. They may quote input too, so they are not rewritten."""
    options = {o.name: o for o in command.params if isinstance(o, click.Option)}
    flags = []
    for name, value in _KEYWORD.findall(message):
        if option := options.get(name):
            flag = (option.secondary_opts if value == "False" else option.opts) or option.opts
            flags.append(flag[0] if option.is_flag else f"{flag[0]} {value.strip(chr(34))}".strip())
    flags += ["--field 'NAME={JSON}'"] * ("fields={" in message and "fields" in options)
    return f"\nOn the command line: {', '.join(dict.fromkeys(flags))}" if flags else ""


@click.group(
    cls=_Commands,
    commands=[convert, add_fields, info, verify, report, transform, save, export, bench],
)
@click.version_option(daskload.__version__, prog_name="daskload")
@click.option("--traceback", is_flag=True, help="Show an error with its Python traceback.")
def main(traceback: bool) -> None:
    """Turn sparse matrices too large for memory into training batches.

    A DATASET is a folder or URL, or a glob of them in quotes, which is read as one.
    """
    # Exiting would spend a third of a second collecting Numba's and Dask's objects.
    atexit.register(gc.freeze)
