"""Finds one list of columns in another, by their ids or else by their names."""

import numpy as np
import pyarrow as pa

from daskload.segments.axis import Axis
from daskload.support.arrays import Array
from daskload.support.errors import InputError
from daskload.table.categories import codes_of

ABOUT_IDS = (
    "Features are matched by id. To match them by name, pass align= a list of names that no file "
    "has twice."
)
_MAKE_UNIQUE = (
    "Make the names unique, as AnnData's var_names_make_unique does; feature_names= takes the new "
    "ones. Or, without like=, pass align= a list without them."
)


def match(source_name: str, source: Axis, target: Axis) -> tuple[Array, bool]:
    """Gives each of the source's columns its number in the target, or -1. Both have names.

    Also tells whether the source's ids were used.
    """
    if source.names == target.names and source.ids == target.ids:
        return np.arange(source.n_listed, dtype=np.int32), bool(source.ids)
    # A file may have ids in the place of names, so every pairing is tried.
    pairings = [(ours, theirs) for ours in source.keys for theirs in target.keys]
    found = [codes_of(ours, theirs) for ours, theirs in pairings]
    counts = [np.count_nonzero(places >= 0) for places in found]
    # Ids are surer than names, even where they find fewer.
    has_ids = bool(source.ids and target.ids) and 2 * counts[0] >= max(counts) > 0
    best = 0 if has_ids else int(np.argmax(counts))
    keys, places = pairings[best][0], found[best]
    is_by_id = bool(source.ids) and keys is source.keys[0]
    if keys.equals(pairings[best][1]):  # so even repeats are told apart
        return np.arange(len(keys), dtype=np.int32), is_by_id
    if not is_by_id:
        theirs = _made_unique(pairings[best][1])
        if _made_unique(keys).equals(theirs):
            return np.arange(len(keys), dtype=np.int32), is_by_id
        if theirs is not pairings[best][1]:
            places = codes_of(keys, theirs)
    _refuse_repeats(source_name, keys, places, ABOUT_IDS if is_by_id else _MAKE_UNIQUE)
    if has_ids:
        _match_the_rest(places, source, target, by_name=found[-1])
    return places.astype(np.int32), is_by_id


def _made_unique(names: pa.Array) -> pa.Array:
    """Repeats become A-1, A-2 and so on, as AnnData names them. Gives `names` if there are none."""
    if names.null_count or len(names.unique()) == len(names):
        return names
    listed = names.to_pylist()
    taken, counts = set(listed), dict[str, int]()
    for place, name in enumerate(listed):
        if name not in counts:
            counts[name] = 0
            continue
        while listed[place] in taken:
            counts[name] += 1
            listed[place] = f"{name}-{counts[name]}"
        taken.add(listed[place])
    return pa.array(listed, names.type)


def _match_the_rest(places: Array, source: Axis, target: Axis, by_name: Array) -> None:
    """Names decide for the columns of which either side does not know the id."""
    ours, theirs = (np.asarray(axis.keys[0].is_null()) for axis in (source, target))
    columns = np.flatnonzero((places < 0) & (by_name >= 0))
    columns = columns[ours[columns] | theirs[by_name[columns]]]
    columns = columns[~np.isin(by_name[columns], places)]
    free, firsts = np.unique(by_name[columns], return_index=True)
    places[columns[firsts]] = free


def _refuse_repeats(source_name: str, keys: pa.Array, places: Array, cure: str) -> None:
    _, firsts, counts = np.unique(places, return_index=True, return_counts=True)
    firsts = np.sort(firsts[(counts > 1) & (places[firsts] >= 0)])
    if len(firsts):
        listed = ", ".join(map(repr, keys.take(firsts[:10]).to_pylist()))
        more = f" and {len(firsts) - 10:,} more" if len(firsts) > 10 else ""
        raise InputError(
            f"{source_name} has several features named {listed}{more}, so they cannot be aligned. "
            f"{cure}"
        )
