"""Every source, view, step and way out meets every other, against a plain model in memory.

The cases are drawn so that each pair of them comes at least once. DASKLOAD_CROSSING_SEED draws
other cases.
"""

import os
import random
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import pytest
from crossing import model, recipes
from crossing.outlets import OUTLETS, TAKE_MIXTURES
from crossing.recipes import RECIPES
from crossing.sources import SOURCES
from crossing.views import MIXTURES, VIEWS, selected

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
        yield Case(source, view, names, outlet, rng.choice(KINDS[0]), dtype)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(source, number, dtype):
        day = model.day(number)
        return SOURCES[source](day, tmp_path_factory.mktemp("source"), dtype), day

    return make


@pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:.*row groups")
@pytest.mark.parametrize(
    "case", list(cases(os.environ.get("DASKLOAD_CROSSING_SEED", "0"))), ids=str
)
def test_rows_come_out_as_the_model_has_them(case, made, tmp_path):
    first = made(case.source, 0, case.dtype)
    view, expected = VIEWS[case.view](
        *first, lambda: made(case.other_source, 1, case.dtype), tmp_path
    )
    train, its_model = selected(*first, None, None) if case.view in MIXTURES else (view, expected)
    recipe = [step for name in case.recipes for step in RECIPES[name][0]()]
    fitted = steps.fit(train, recipe) if recipe else []
    expected = recipes.modelled(case.recipes, fitted, its_model, expected)
    expected.assert_equals(OUTLETS[case.outlet](view, fitted, tmp_path))
