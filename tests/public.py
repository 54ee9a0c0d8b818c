"""Every public name, with the members of its classes."""

import inspect
from functools import cached_property

import daskload
import daskload.dashboard
import daskload.torch
import daskload.torch.scvi

# What torch and its frameworks call, and users do not.
_HOOKS = {"named_modules"}


def _members(cls):
    for owner in reversed(cls.__mro__):
        for name, member in vars(owner).items() if owner.__module__.startswith("daskload") else ():
            is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
            if is_code and not name.startswith("_") and name not in _HOOKS:
                yield name, getattr(cls, name)


def _names():
    modules = daskload, daskload.steps, daskload.torch, daskload.torch.scvi, daskload.dashboard
    for module in modules:
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                yield (path := f"{module.__name__}.{name}"), thing
                members = _members(thing) if inspect.isclass(thing) else ()
                yield from ((f"{path}.{inner}", member) for inner, member in members)


PUBLIC = dict(_names())
