"""Each view, with its model. It gets a dataset and its model, and `other` gives a second pair."""

import numpy as np
import pyarrow.compute as pc

import daskload
from crossing.model import Model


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


def mixed(dataset, model, other, folder):
    second, its_model = filtered(*other(), None, None)
    return daskload.mix([dataset, second]), Model.joined([model, its_model.moved(dataset_id=1)])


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
    "saved view": chain(filtered, saved),
    "piece of saved concat": chain(concatenated, saved, piece(stratify=True)),
    "mixture": chain(selected, mixed),
}
MIXTURES = {"mixture"}
