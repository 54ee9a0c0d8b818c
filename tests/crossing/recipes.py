"""Each step, beside the same in scikit-learn or NumPy.

A twin takes the model of the rows that it is fitted on, and returns a function for any rows.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn import preprocessing
from sklearn.decomposition import PCA
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import TfidfTransformer

from daskload import steps


def with_features(model, X):
    X = X.toarray() if hasattr(X, "toarray") else X
    return replace(model, X=pd.DataFrame(np.asarray(X), model.X.index))


def with_field(model, **values):
    return replace(model, fields=model.fields.assign(**values))


def transformer(make):
    def twin(train, _):
        fitted = make().fit(train.X.to_numpy(float))
        return lambda model: with_features(model, fitted.transform(model.X.to_numpy(float)))

    return twin


def formula(function):
    return lambda *_: lambda model: with_features(model, function(model.X.to_numpy(float)))


def hashed(X):
    rows = [{str(column): value for column, value in enumerate(row)} for row in X]
    return FeatureHasher(7, alternate_sign=False).transform(rows)


def common_features(train, _):
    is_kept = (train.X != 0).sum().to_numpy() >= 12
    return lambda model: with_features(model, model.X.loc[:, is_kept])


def common_labels(train, _):
    return lambda model: replace(model, Y=model.Y.loc[:, train.Y.sum() >= 7])


def row_sums(*_):
    return lambda model: replace(model, fields=model.fields.assign(total=model.X.sum(axis=1)))


def variable_genes(train, fitted):
    """Which genes are chosen is compared with scanpy elsewhere. Here they must be delivered."""
    chosen = np.asarray(fitted[-1].state)
    return lambda model: with_features(model, np.log1p(model.X.to_numpy(float))[:, chosen])


def row_counts(*_):
    return lambda model: with_field(model, n=(model.X != 0).sum(axis=1))


def first_component(train, _):
    pca = PCA(1, svd_solver="full").fit(train.X.to_numpy(float))
    return lambda model: with_field(model, pca=pca.transform(model.X.to_numpy(float))[:, 0])


def common_sites(train, _):
    counts = train.fields.site.value_counts()
    kept = counts.index[counts >= 10]
    return lambda model: with_field(
        model, site=model.fields.site.where(model.fields.site.isin(kept))
    )


def scaled_prices(train, _):
    def logarithms(model):
        return np.log1p(model.fields[["price"]].to_numpy(float).clip(0.1, 0.3))

    scaler = preprocessing.StandardScaler().fit(logarithms(train))
    return lambda model: with_field(model, price=scaler.transform(logarithms(model))[:, 0])


def doubled(X):
    return X * 2


# Each makes its steps anew, as a recipe is fitted only once.
RECIPES = {
    "no step": (list, formula(lambda X: X)),
    "Log1p": (lambda: [steps.Log1p()], formula(np.log1p)),
    "Normalize": (lambda: [steps.Normalize()], transformer(preprocessing.Normalizer)),
    "Normalize and Log1p": (
        lambda: [steps.Normalize(total=50), steps.Log1p()],
        formula(lambda X: np.log1p(50 * preprocessing.normalize(X, "l1"))),
    ),
    "Binarize": (lambda: [steps.Binarize(0.1234)], formula(lambda X: X > 0.1234)),
    "Tfidf": (lambda: [steps.Tfidf()], transformer(TfidfTransformer)),
    "MaxAbsScale": (lambda: [steps.MaxAbsScale()], transformer(preprocessing.MaxAbsScaler)),
    "VarianceScale": (
        lambda: [steps.VarianceScale()],
        transformer(lambda: preprocessing.StandardScaler(with_mean=False)),
    ),
    "SelectFeatures": (lambda: [steps.SelectFeatures(min_count=12)], common_features),
    "HashFeatures": (lambda: [steps.HashFeatures(7, alternate_sign=False)], formula(hashed)),
    "DropRareLabels": (lambda: [steps.DropRareLabels(7)], common_labels),
    "RowSums": (lambda: [steps.RowSums("total")], row_sums),
    "RowSums of nonzero": (lambda: [steps.RowSums("n", nonzero=True)], row_counts),
    "PCA": (lambda: [steps.PCA(1)], first_component),
    "HighlyVariable": (lambda: [steps.Log1p(), steps.HighlyVariable(4)], variable_genes),
    "Clip": (lambda: [steps.Clip(high=2.5)], formula(lambda X: X.clip(max=2.5))),
    "DropRareCategories": (lambda: [steps.DropRareCategories("site", 10)], common_sites),
    "Standardize": (
        lambda: [
            steps.Clip(0.1, 0.3, field="price"),
            steps.Log1p(field="price"),
            steps.Standardize(field="price"),
        ],
        scaled_prices,
    ),
    "function": (lambda: [doubled], formula(lambda X: 2 * X)),
}


def modelled(names, fitted, train, model):
    """`model` after the recipes of these names, which are fitted on `train`."""
    for name in names:
        make, twin = RECIPES[name]
        own, fitted = fitted[: len(make())], fitted[len(make()) :]
        apply = twin(train, own)
        train, model = apply(train), apply(model)
    return model
