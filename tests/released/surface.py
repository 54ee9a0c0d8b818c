"""The JSON that commands and the dashboard give to scripts, as plain data."""

import json
from urllib.request import urlopen

from click.testing import CliRunner

import daskload
import daskload.torch
from daskload.cli.main import main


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
