"""How a contestant's process reports. It imports next to nothing, since start-up is timed."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any


def memory(field: str) -> int:
    """From /proc, because `getrusage` would count the parent's peak as well."""
    with open("/proc/self/status") as status:
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status.read())[0])


def enter(functions: Mapping[str, Callable[..., Any]]) -> None:
    """Call the function that the command line names, with the rest as its arguments."""
    report = functions[sys.argv[1]](*sys.argv[2:]) or {}
    print(json.dumps({"peak_bytes": memory("VmHWM"), **report}))
