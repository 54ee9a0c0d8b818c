"""Every source, view, step and way out meets every other, against a plain model in memory.

The cases are drawn so that each pair of them comes at least once. DASKLOAD_CROSSING_SEED draws
other cases.
"""

import os
import random
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, product
from typing import NamedTuple

import pytest
from crossing import model, recipes
from crossing.outlets import OUTLETS, TAKE_MIXTURES
from crossing.recipes import RECIPES
from crossing.sources import SOURCES
from crossing.views import MIXTURES, VIEWS, in_other_order, other_order, recoded, selected

import daskload
from daskload import steps

KINDS = [list(table) for table in (SOURCES, VIEWS, RECIPES, OUTLETS)]


class Case(NamedTuple):
    source: str
    view: str
    recipes: list[str]
    outlet: str
    other_source: str  # of a second member
    dtype: str

    def __str__(self):
        return f"{self.source}, {self.view}, {' + '.join(self.recipes)}, {self.outlet}"


def is_possible(choice):
    return choice[1] not in MIXTURES or choice[3] in TAKE_MIXTURES


def pairs_in(choice):
    return set(combinations(enumerate(choice), 2))


def covering(rng):
    """Choices of one of each kind. Each is the best of some that have a pair not yet met."""
    unmet = {
        ((first, one), (second, other))
        for first, second in combinations(range(len(KINDS)), 2)
        for one, other in product(KINDS[first], KINDS[second])
        if (first, second) != (1, 3) or is_possible((None, one, None, other))
    }
    for pair in rng.sample(sorted(unmet), len(unmet)):
        if pair not in unmet:
            continue
        given = dict(pair)
        drawn = (
            [given.get(number) or rng.choice(names) for number, names in enumerate(KINDS)]
            for _ in range(150)
        )
        best = max(filter(is_possible, drawn), key=lambda choice: len(pairs_in(choice) & unmet))
        unmet -= pairs_in(best)
        yield best


def cases(seed):
    rng = random.Random(seed)
    for source, view, recipe, outlet in covering(rng):
        names = [recipe]
        if recipe != "no step":
            # Genes are chosen among counts, so that recipe can only come first.
            later = [name for name in RECIPES if name not in (recipe, "no step", "HighlyVariable")]
            names += rng.sample(later, rng.randint(0, 2))
        dtype = rng.choice(["float32", "float32", "float64", "int64"])
        case = Case(source, view, names, outlet, rng.choice(KINDS[0]), dtype)
        marks = [pytest.mark.integration] if outlet == "workers" else []
        yield pytest.param(case, id=str(case), marks=marks)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(source, number, dtype):
        day = model.day(number)
        return SOURCES[source](day, tmp_path_factory.mktemp("source"), dtype), day

    return make


@pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:.*row groups")
@pytest.mark.parametrize("case", list(cases(os.environ.get("DASKLOAD_CROSSING_SEED", "0"))))
def test_rows_come_out_as_the_model_has_them(case, made, tmp_path):
    first = made(case.source, 0, case.dtype)
    view, expected = VIEWS[case.view](
        *first, lambda: made(case.other_source, 1, case.dtype), tmp_path
    )
    train, its_model = view, expected
    if case.view in MIXTURES:
        own = recoded(*first, None, tmp_path) if "like" in case.view else first
        train, its_model = selected(*own, None, None)
    recipe = [step for name in case.recipes for step in RECIPES[name][0]()]
    fitted = steps.fit(train, recipe) if recipe else []
    expected = recipes.modelled(case.recipes, fitted, its_model, expected)
    expected.assert_equals(OUTLETS[case.outlet](view, fitted, tmp_path))


def read_with(monkeypatch, like, keeps):
    """Makes the sources pass `like`, and only those of their own keywords that `keeps` accepts."""

    def read(function, *arguments, **keywords):
        return function(*arguments, like=like, **{k: v for k, v in keywords.items() if keeps(k)})

    for name in "convert", "open_parquet":
        monkeypatch.setattr(daskload, name, partial(read, getattr(daskload, name)))


@pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:.*row groups")
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_is_read_like_a_dataset_in_another_order(source, tmp_path, monkeypatch):
    other, day = other_order(tmp_path), model.day(1)
    listed = daskload.convert(
        other.to_scipy()[0],
        tmp_path / "listed",
        labels=other.to_scipy()[1],
        feature_names=other.feature_names,
        label_names=other.label_names,
    )
    read_with(monkeypatch, listed, lambda keyword: True)
    dataset = SOURCES[source](day, tmp_path, "float32")
    expected = replace(in_other_order(day), fields=day.fields)
    expected.assert_equals(OUTLETS["Loader"](dataset, [], tmp_path))


@pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:.*row groups")
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_is_read_by_its_own_recipe(source, made, tmp_path, monkeypatch):
    (first, _), day = made(source, 0, "float64"), model.day(1)
    read_with(monkeypatch, first, lambda keyword: keyword == "labels")
    dataset = SOURCES[source](day, tmp_path, None)
    assert (dataset.dtype, dataset.feature_names) == ("float64", first.feature_names)
    known = day.fields.site.where(day.fields.site.isin(dataset.fields["site"].categories))
    pages = dataset.fields["path"].categories
    paths = [" ".join(p if p in pages else "?" for p in path.split()) for path in day.fields.path]
    expected = replace(day, fields=day.fields.assign(site=known, path=paths))
    expected.assert_equals(OUTLETS["Loader"](dataset, [], tmp_path))
