"""Lays out `--help`, with commands and flags in groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

_COMMAND_GROUPS = {
    "Making a dataset": ["convert", "add-fields", "transform", "save"],
    "Looking at one": ["info", "report", "verify", "bench"],
    "Using a model": ["train", "evaluate", "predict"],
    "Passing it on": ["export"],
}
# By their Python names. Any other flag is listed last.
_FLAG_GROUPS = {
    "Source": ["format", "transpose", "like", "compression", "check_counts", "source_options"],
    "Features": [
        "columns",
        "n_features",
        "dtype",
        "feature_base",
        "feature_names",
        "feature_ids",
        "align",
    ],
    "Labels": [
        "labels",
        "label_columns",
        "n_labels",
        "label_format",
        "transpose_labels",
        "label_base",
        "label_names",
    ],
    "Fields": ["fields", "file_field"],
    "Logs": ["rows", "order"],
    "CSV": ["header", "names", "delimiter", "decimal"],
    "Destination": ["overwrite", "groups", "no_groups", "shuffle", "seed", "storage_options"],
    "Running": [
        "scheduler",
        "workers",
        "memory_limit",
        "scratch",
        "progress",
        "dashboard",
        "dashboard_address",
        "report",
    ],
    "Tuning": ["range_bytes", "part_bytes", "row_group_bytes"],
}


class Command(click.Command):
    """A command that says what to do about surplus arguments."""

    allow_extra_args = True  # so that they are refused here, and not by click

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        extra = super().parse_args(ctx, args)
        if extra and not ctx.resilient_parsing:
            noun = "argument" if len(extra) == 1 else "arguments"
            ctx.fail(
                f"Got unexpected extra {noun} ({' '.join(extra)}). If the shell expanded a glob, "
                "put it in quotes."
            )
        return extra


class CommandWithGroups(Command):
    """A command whose help lists the flags of `convert` in groups."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            flag.name: flag.get_help_record(ctx)
            for flag in self.get_params(ctx)
            if isinstance(flag, click.Option)
        }
        _write_groups(formatter, _FLAG_GROUPS, rows, "Other options")

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_epilog(formatter, self.epilog)


class GroupedCommands(click.Group):
    """Lists its commands in groups."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {name: (name, each.get_short_help_str(100)) for name, each in self.commands.items()}
        _write_groups(formatter, _COMMAND_GROUPS, rows, "Other commands")

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_epilog(formatter, self.epilog)


def examples(*commands: str) -> str:
    """Make an epilog of command lines, which click will not wrap."""
    return "\b\nExamples:\n" + "\n".join(f"  {command}" for command in commands)


def _write_epilog(formatter: click.HelpFormatter, epilog: str | None) -> None:
    """Write it at the margin. Click would indent it, as if it were part of the last group."""
    formatter.write_paragraph()
    formatter.write_text(epilog or "")


def _write_groups(
    formatter: click.HelpFormatter,
    groups: Mapping[str, Sequence[str]],
    rows: Mapping[Any, tuple[str, str] | None],
    other_title: str,
) -> None:
    grouped = {name for names in groups.values() for name in names}
    others = [name for name in rows if name not in grouped]
    for title, names in {**groups, other_title: others}.items():
        listed = [row for row in map(rows.get, names) if row]
        if listed:
            with formatter.section(title):
                formatter.write_dl(listed)
