"""Public signatures, flags, JSON fields and routes, as plain data."""

import importlib
import inspect
import json
import re
from urllib.request import urlopen

import click
from click.testing import CliRunner
from helpers import ROOT

import daskload
import daskload.torch
from daskload.cli.main import main

MODULES = ("daskload", "daskload.steps", "daskload.torch", "daskload.dashboard")
NOT_CONSTRUCTED = ("Dataset", "Stats", "SparseBatch", "Step")
SPECIAL = ("__len__", "__iter__", "__next__", "__call__", "__getitem__")


def signatures(dataset):
    """Each name's parameters, as (name, kind, default); None where it is not called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_called = inspect.isfunction(value) or (
                inspect.isclass(value)
                and not issubclass(value, Exception)
                and name not in NOT_CONSTRUCTED
            )
            found[path] = _parameters(value) if is_called else None
            if inspect.isclass(value):
                found |= _members(path, value)
    loader = daskload.torch.Loader(dataset, 4)
    results = {
        "mix()": daskload.mix([dataset]),
        "batches()": daskload.batches(dataset, 4),
        "next(batches())": next(iter(daskload.batches(dataset, 4))),
        "to_dask()": daskload.to_dask(dataset),
        "stats()": daskload.stats(dataset),
        "Loader().stats": loader.stats,
        "padded_features()": next(iter(loader)).padded_features(),
    }
    for path, result in results.items():
        found |= _members(path, type(result))
    return found


def _members(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("daskload")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    members = {name: getattr(kind, name, None) for name in sorted(names)}
    return {
        f"{path}.{name}": _parameters(member) if inspect.isfunction(member) else None
        for name, member in members.items()
        if name in SPECIAL or not name.startswith("_")
    }


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def error_bases():
    errors = ("DaskloadError", "InputError", "DatasetError")
    return {name: [base.__name__ for base in getattr(daskload, name).__mro__] for name in errors}


def flags():
    found = {}
    for name, command in {"": main, **main.commands}.items():
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        found[f"{name} arguments"] = [[p.name, p.nargs] for p in arguments]
        for option in (p for p in command.params if p not in arguments):
            default = option.default if isinstance(option.default, int | float | str) else None
            for flag in option.opts + option.secondary_opts:
                found[f"{name} {flag}"] = [option.is_flag, option.multiple, default or None]
    return found


def pipeline_flags():
    text = {path.name: path.read_text() for path in sorted(ROOT.glob("pipelines/*.py"))}
    return {name: re.findall(r'add_argument\(\s*"([\w-]+)"', own) for name, own in text.items()}


def json_fields(source, folder):
    data = folder / "data"
    commands = {
        "convert --dry-run": ["convert", source, data, "--dry-run"],
        "convert": ["convert", source, data],
        "info": ["info", data],
        "info --stats": ["info", data, "--stats"],
        "verify": ["verify", data],
        "verify, failing": ["verify", folder / "nothing"],
        "transform": ["transform", data, folder / "scaled", "--step", "tfidf"],
        "export": ["export", data, folder / "export", "--format", "mtx"],
        "bench": ["bench", data, "--seconds", 0],
    }
    found = {}
    for name, arguments in commands.items():
        result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
        found |= _fields(name, json.loads(result.stdout)) | {f"{name} exit": result.exit_code}
    return found


def routes(client, source, folder):
    daskload.convert(source, folder, scheduler=client)
    root, found = client.dashboard_link.removesuffix("/status"), {}
    for route in ("/daskload", "/daskload.json"):
        with urlopen(root + route) as response:
            found[route], body = response.headers.get_content_type(), response.read()
    return found | _fields("/daskload.json", json.loads(body)) | {"/daskload.json": "list"}


def _fields(path, value):
    found = {path: "number" if type(value) in (int, float) else type(value).__name__}
    for name, inner in value.items() if isinstance(value, dict) else ():
        found |= _fields(f"{path}.{name}", inner)
    return found | (_fields(f"{path}[]", value[0]) if value and isinstance(value, list) else {})
