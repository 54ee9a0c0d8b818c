"""Each view, with its model. It gets a dataset and its model, and `other` gives a second pair."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow.compute as pc

import daskload
from crossing.model import Model

OTHER_FEATURES = ["g8", "g3", "new", "g4", "g7", "g5", "g6", "g1", "g2"]
OTHER_LABELS = ["fox", "gnu", "cat", "dog"]
OTHER_SITES = ["é", "d", "b", "c"]


def whole(dataset, model, other, folder):
    return dataset, model


def selected(dataset, model, other, folder):
    mask = model.ids % 5 < 3
    return dataset.select(mask), model.rows(mask)


def filtered(dataset, model, other, folder):
    view = dataset.where((pc.field("price") <= 0.1) | (pc.field("site") == "b"))
    return view, model.rows((model.fields.price <= 0.1) | (model.fields.site == "b"))


def piece(**way):
    def make(dataset, model, other, folder):
        train, valid = dataset.split([0.75, 0.25], seed=1, **way)
        assert sorted([*train.row_ids, *valid.row_ids]) == model.ids.tolist()
        is_train = np.isin(model.ids, train.row_ids)
        if "groups" in way:
            assert not set(model.fields.user[is_train]) & set(model.fields.user[~is_train])
        return train, model.rows(is_train)

    return make


def concatenated(dataset, model, other, folder):
    second, its_model = selected(*other(), None, None)
    joined = daskload.concat([dataset, second])
    return joined, Model.joined([model, its_model.moved(first_id=len(dataset))])


def saved(dataset, model, other, folder):
    return daskload.save(dataset, folder / "saved", row_group_bytes=1500), model


def stored_by_user(dataset, model, other, folder):
    """Two datasets that are each stored by groups, of which the second keeps parts of its own."""

    def stored(dataset, model, name):
        return daskload.save(dataset, folder / name, groups="user", row_group_bytes=1500), model

    return concatenated(*stored(dataset, model, "one"), lambda: stored(*other(), "two"), folder)


def mixed(dataset, model, other, folder):
    second, its_model = filtered(*other(), None, None)
    return daskload.mix([dataset, second]), Model.joined([model, its_model.moved(dataset_id=1)])


def other_order(tmp_path):
    """A dataset whose columns and categories are in another order, with some gone and some new."""
    return _converted_once(tmp_path.parent / "other-order")


@cache
def _converted_once(folder):
    folder.mkdir()
    table = pd.DataFrame(1, range(2), [*OTHER_FEATURES, *OTHER_LABELS]).assign(site="b")
    table.to_parquet(folder / "other.parquet")
    fields = {"site": {"category": "site", "categories": OTHER_SITES}}
    keywords = {"columns": OTHER_FEATURES, "label_columns": OTHER_LABELS, "fields": fields}
    return daskload.convert(folder / "other.parquet", folder / "other", **keywords)


def in_other_order(model):
    X = model.X.reindex(columns=OTHER_FEATURES, fill_value=0)
    fields = model.fields.assign(site=model.fields.site.where(model.fields.site.isin(OTHER_SITES)))
    return Model(X, model.Y.reindex(columns=OTHER_LABELS, fill_value=0), fields)


def recoded(dataset, model, other, folder):
    return dataset.like(other_order(folder)), in_other_order(model)


def with_recoded(view):
    """A view of two members, of which the second is recoded too."""

    def make(dataset, model, other, folder):
        first = recoded(dataset, model, None, folder)
        return view(*first, lambda: recoded(*other(), None, folder), folder)

    return make


def aligned(dataset, model, other, folder):
    """The second member lacks a feature, and has the others in another order."""
    second, its_model = other()
    kept = [name for name in OTHER_FEATURES if name != "new"]
    joined = daskload.concat([dataset, daskload.concat([second], align=kept)], align="union")
    its_model = replace(its_model, X=its_model.X.assign(g0=0)).moved(first_id=len(dataset))
    return joined, Model.joined([model, its_model])


def chain(*makers):
    def make(dataset, model, other, folder):
        for maker in makers:
            dataset, model = maker(dataset, model, other, folder)
        return dataset, model

    return make


VIEWS = {
    "whole": whole,
    "select": selected,
    "where": filtered,
    "split": piece(),
    "stratified": piece(stratify=True),
    "groups": piece(groups="user"),
    "concat": concatenated,
    "piece of concat": chain(concatenated, filtered, piece(stratify="site")),
    "aligned": aligned,
    "stratified groups of aligned": chain(aligned, piece(groups="user", stratify="site")),
    "saved view": chain(filtered, saved),
    "piece of saved concat": chain(concatenated, saved, piece(stratify=True)),
    "stored by groups": stored_by_user,
    "mixture": chain(selected, mixed),
    "like": chain(selected, recoded),
    "saved piece of likes": chain(with_recoded(concatenated), piece(stratify=True), saved),
    "mixture of likes": with_recoded(mixed),
}
MIXTURES = {"mixture", "mixture of likes"}
