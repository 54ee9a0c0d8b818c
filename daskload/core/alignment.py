"""Chooses one list of features for sources whose features differ, as `align=` asks.

Features match by id where the sources have ids, and otherwise by name.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from daskload.core.arrays import Array
from daskload.core.compatibility import ABOUT_IDS, match, without_versions
from daskload.core.errors import InputError
from daskload.core.meaning import Axis
from daskload.core.names import Names

AlignBy = str | list[str]  # "union", "intersection", or the names or ids to keep

_LEAST_SHARE = 0.02
_CHECK_NAMES = (
    "Check that they are of one species, and named alike; feature_ids= and feature_names= in "
    "convert give a source other ids and names."
)

logger = logging.getLogger("daskload")


class Listed(NamedTuple):
    """A source's features, which have names."""

    source: str  # for messages
    axis: Axis


class Alignment(NamedTuple):
    features: Axis
    places: list[Array]  # for each source, where each of its columns goes, or -1


def alignment_of(sources: Sequence[Listed], how: AlignBy, *, may_be_disjoint: bool) -> Alignment:
    """`may_be_disjoint` lets a union take a source that shares nothing with those before it."""
    axes = [each.axis for each in sources]
    if isinstance(how, str):
        lists, by_id = _keys(sources)
        keys = _chosen(sources, lists, how, by_id=by_id, may_be_disjoint=may_be_disjoint)
        seen = [Axis(len(each), each, each if by_id else None) for each in lists]
    else:
        keys, seen = how, axes
    target = Axis(len(keys), keys)
    found = [match(each.source, axis, target) for each, axis in zip(sources, seen, strict=True)]
    places = [each for each, _ in found]
    by_id = any(is_by_id for _, is_by_id in found)
    _check_found(sources, places, keys, is_given=not isinstance(how, str))

    # Where a source has ids in the place of names, another may know the true ones.
    pairs = sorted(zip(axes, places, strict=True), key=lambda pair: not pair[0].ids)
    names = _texts([(axis.names, its) for axis, its in pairs], keys) if by_id else keys
    ids = None
    if any(axis.ids for axis in axes):
        ids = _texts([(axis.ids, its) for axis, its in pairs], [""] * len(keys))
    if ids and by_id:  # a key is an id, unless it is a name whose id no source knows
        known = set(ids)
        of_names = [axis.names or () for axis in axes if not axis.ids]
        unknown = set[str]().union(*filter(known.isdisjoint, of_names))
        ids = [key if id or key not in unknown else "" for key, id in zip(keys, ids, strict=True)]
    return Alignment(Axis(len(keys), names, ids), places)


def _keys(sources: Sequence[Listed]) -> tuple[list[list[str]], bool]:
    """Lists what each source's features are matched by, and tells whether those are ids."""
    names = [list(axis.names or ()) for _, axis in sources]
    with_ids = [axis for _, axis in sources if axis.ids]
    if not with_ids:
        return _version_free(names), False
    known = _known_features(with_ids)
    ids = _version_free([_ids_of(source, known) for source in sources])
    are_names_unsure = any(not Names.of(axis.names or ()).are_distinct for axis in with_ids)
    is_each_named_alike = all(each == names[0] for each in names)
    by_id = (
        len(with_ids) == len(sources)
        or _n_shared(ids) > _n_shared(names)
        or (are_names_unsure and not is_each_named_alike)
    )
    return (ids if by_id else names), by_id


def _known_features(axes: Sequence[Axis]) -> Axis:
    """Unites the features of the sources that have both ids and names."""
    known: dict[str, str] = {}
    for axis in axes:
        ids = without_versions(axis.keys[0]).to_pylist()
        for id, name in zip(ids, axis.names or (), strict=False):
            if id:
                known.setdefault(id, name)
    return Axis(len(known), list(known.values()), list(known))


def _ids_of(listed: Listed, known: Axis) -> list[str]:
    """Lists a source's ids. If it has none, others' are looked up. Names stand in for the rest."""
    source, axis = listed
    names = list(axis.names or ())
    ids = axis.ids
    if not ids:
        try:
            places, _ = match(source, axis, known)
        except InputError:  # repeated names, which are refused later if they are kept
            return names
        ids = Names(known.keys[0].take(np.ma.masked_less(places, 0)).fill_null(""))
    return [id or name for id, name in zip(ids, names, strict=True)]


def _version_free(lists: list[list[str]]) -> list[list[str]]:
    """Drops the versions of Ensembl ids, if they are all that keeps some apart."""
    bare = [without_versions(Names.of(each).strings).to_pylist() for each in lists]
    return bare if _n_shared(bare) > _n_shared(lists) else lists


def _n_shared(lists: list[list[str]]) -> int:
    return len(set(lists[0]).intersection(*lists[1:]))


def _chosen(
    sources: Sequence[Listed],
    lists: list[list[str]],
    how: str,
    *,
    by_id: bool,
    may_be_disjoint: bool,
) -> list[str]:
    """Makes the union or intersection of the lists, in the order that anndata.concat gives."""
    if all(keys == lists[0] for keys in lists):
        return lists[0]
    cure = f"{_CHECK_NAMES} {ABOUT_IDS}" if by_id else _CHECK_NAMES
    if not may_be_disjoint:
        _refuse_strangers(sources, lists, cure)
    if how == "union":
        known = set(lists[0])
        for (source, _), keys in zip(sources[1:], lists[1:], strict=True):
            if keys and known and known.isdisjoint(keys):
                problem = (
                    f"{source} shares no feature with the sources before it. Its first is "
                    f"{keys[0]!r}, and theirs is {lists[0][0]!r}. {cure}"
                )
                if not may_be_disjoint:
                    raise InputError(problem)
                logger.warning("%s", problem)
            known.update(keys)
        return sorted(known)
    shared = list(dict.fromkeys(lists[0]))
    for (source, _), keys in zip(sources[1:], lists[1:], strict=True):
        theirs = set(keys)
        shared = [key for key in shared if key in theirs]
        if not shared:
            raise InputError(
                f"{source} has no feature that all the sources before it have. Its first is "
                f"{keys[0]!r}, and that of {sources[0].source} is {lists[0][0]!r}. {cure}"
            )
    return shared


def _refuse_strangers(sources: Sequence[Listed], lists: list[list[str]], cure: str) -> None:
    """Refuses a study that shares only a few genes, as human and mouse symbols do by chance."""
    known = set(lists[0])
    for (source, _), keys in zip(sources[1:], lists[1:], strict=True):
        n_shared = len(known.intersection(keys))
        if 0 < n_shared < _LEAST_SHARE * min(len(known), len(keys)):
            raise InputError(
                f"{source} shares only {n_shared:,} of its {len(keys):,} features with the sources "
                f"before it. {cure} If that is right, pass align= the list of those to keep."
            )
        known.update(keys)


def _check_found(
    sources: Sequence[Listed], places: list[Array], keys: list[str], *, is_given: bool
) -> None:
    """Refuses a source with none of the chosen features, and warns of any that no source has."""
    is_found = np.zeros(len(keys), bool)
    for (source, axis), its in zip(sources, places, strict=True):
        if (its < 0).all():
            raise InputError(
                f"{source} has none of the features in align. Its first is "
                f"{(axis.names or [''])[0]!r}, and align's is {keys[0]!r}. {_CHECK_NAMES}"
            )
        is_found[its[its >= 0]] = True
    if is_given and not is_found.all():
        absent = list(compress(keys, ~is_found))
        logger.warning(
            "No source has %s of the features in align, so those are all zero: %s",
            f"{len(absent):,}",
            ", ".join(absent)[:200],
        )


def _texts(found: list[tuple[Sequence[str] | None, Array]], unknown: list[str]) -> list[str]:
    """Takes each feature's name or id from the first source that has it, or else from `unknown`."""
    texts = np.array(unknown, object)
    for its, places in found[::-1]:
        if its:
            columns = np.flatnonzero(places[: len(its)] >= 0)
            texts[places[columns]] = np.array(list(its), object)[columns]
    return list(texts)
