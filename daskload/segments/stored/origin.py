"""A dataset's origin, its sources and options, which decides whether a rerun has work to do."""

from typing import Any

from daskload.storage.addresses import place_of
from daskload.storage.commit import new_token

Origin = dict[str, Any]


def unknown_version() -> str:
    """A version that matches no other, for a source that cannot show that it is unchanged."""
    return f"unknown-{new_token()}"


def with_places(origin: Origin) -> Origin:
    """The same for every spelling of the sources' addresses."""
    sources = [source | {"name": place_of(source["name"])} for source in origin["sources"]]
    return origin | {"sources": sources}


def difference(old: Origin, new: Origin) -> str | None:
    """The first thing in which two origins differ."""
    had, has = ({source["role"] for source in origin["sources"]} for origin in (old, new))
    if "labels" in had ^ has:
        return f"it was made {'with' if 'labels' in had else 'without'} labels="
    if old["options"].get("like") != new["options"].get("like"):
        if "like" not in new["options"]:
            return "it was made with like="
        return "it was not made like= a dataset of these columns, labels and categories"
    for name in sorted(old["options"].keys() | new["options"].keys()):
        if old["options"].get(name) != new["options"].get(name):
            was, now = (
                f"{o['options'][name]!r:.300}" if name in o["options"] else "unset"
                for o in (old, new)
            )
            return f"its {name} was {was}, not {now}"
    was, now = (", ".join(s["name"] for s in with_places(o)["sources"]) for o in (old, new))
    if was != now:
        return f"it was made from {was[:300]}, not {now[:300]}"
    for before, after in zip(old["sources"], new["sources"], strict=True):
        if after["version"].startswith("unknown") or before["version"].startswith("unknown"):
            return f"there is no telling whether {after['name']} has changed since"
        # Only what both recorded: an earlier release, or another client, saw less.
        if any(before[key] != after[key] for key in before.keys() & after.keys() - {"name"}):
            return f"{after['name']} has changed since (its size, its time or its content)"
    return None
