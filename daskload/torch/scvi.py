"""Lets scvi-tools train on a dataset. It needs the extra `scvi`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from daskload.core.arguments import field_names
from daskload.core.counts import CHOOSE_COUNTS, are_counts
from daskload.core.errors import InputError
from daskload.dataset.classes import Classes
from daskload.dataset.dataset import Dataset
from daskload.dataset.fields import field_type
from daskload.dataset.opening import view_of
from daskload.dataset.provenance import originals_of
from daskload.steps import apply
from daskload.steps.base import Steps
from daskload.storage.location import Url
from daskload.torch.batch import SparseBatch
from daskload.torch.loader import Loader

__all__ = ["DataModule"]

_FOR_TRAINING = "drop_last", "weights", "epoch_rows"  # which would leave cells out elsewhere
_N_SAMPLED = 16  # cells of each study, which are checked to hold counts
_NO_LABEL = "Unknown"


class DataModule(LightningDataModule):
    """Gives scVI its batches, on one rank or several.

    Make the model with `scvi.model.SCVI(registry=module.registry)`, and train it with
    `model.train(datamodule=module)`.

    Args:
        dataset: A `Dataset`, a view of one, or a dataset's URL. It must hold counts.
        batch_key: The field of categories or integers whose effect is to be removed, such as the
            study. Every cell needs a value.
        labels_key: A field of categories or integers, such as the cell type.
        valid: The cells to validate on; or the share of `dataset` to hold out for that, at random.
            With 0, there is no validation.
        steps: Fitted steps that choose genes, such as `HighlyVariable`.
        batch_size: The cells in a batch, on each rank.
        categorical_covariate_keys: More fields like `batch_key`.
        continuous_covariate_keys: Number fields whose effect is to be removed.
        seed: Decides the held-out cells, and the order of each epoch.
        loader_options: Other keywords for each `Loader`, such as `cache`. Only training takes
            `drop_last`, `weights` and `epoch_rows`.

    Attributes:
        n_obs: The number of cells, with those to validate on.
        n_vars: The number of genes, after the steps.
        n_batch: The number of values of `batch_key`.
        n_labels: The number of values of `labels_key`.

    Raises:
        InputError: A study holds other values than counts, or a cell lacks a batch or a covariate.
    """

    def __init__(
        self,
        dataset: Dataset | Url,
        batch_key: str | None = None,
        labels_key: str | None = None,
        *,
        valid: Dataset | float = 0.1,
        steps: Steps | None = None,
        batch_size: int = 128,
        categorical_covariate_keys: Sequence[str] = (),
        continuous_covariate_keys: Sequence[str] = (),
        seed: int = 0,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self._cells = dataset if isinstance(dataset, Dataset) else Dataset(view_of(dataset))
        self._train, self._valid = _train_and_valid(self._cells, valid, seed)
        used = [self._train] if self._valid is None else [self._train, self._valid]
        for cells in used:
            _require_counts(cells, steps)
        self._tensors = _Tensors(
            _Codes.of(used, batch_key, "batch_key"),
            _Codes.of(used, labels_key, "labels_key"),
            [
                _Codes.of(used, name, "categorical_covariate_keys")
                for name in _names("categorical_covariate_keys", categorical_covariate_keys)
            ],
            _numbers(used, _names("continuous_covariate_keys", continuous_covariate_keys)),
        )
        self._for_training = {
            k: loader_options.pop(k) for k in _FOR_TRAINING if k in loader_options
        }
        self._options = {"steps": steps, "batch_size": batch_size, "seed": seed, **loader_options}
        sample = self._loader(self._train)
        self._genes = sample.feature_names or list(map(str, range(sample.n_features)))

        # scvi-tools reads these.
        self.n_train, self.n_val = len(self._train), len(self._valid or ())
        self.n_obs, self.n_vars = self.n_train + self.n_val, sample.n_features
        self.n_batch, self.n_labels = (
            len(self._tensors.batch.names),
            len(self._tensors.labels.names),
        )
        self.n_continuous_cov = len(self._tensors.numbers)
        self.n_cats_per_cov = [len(each.names) for each in self._tensors.categories] or None

    @property
    def registry(self) -> dict[str, Any]:
        """What scvi-tools records of an AnnData. So a saved model also loads with an export."""
        tensors = self._tensors
        genes = {
            "n_obs": self.n_obs,
            "n_vars": self.n_vars,
            "column_names": np.array(self._genes, object),
        }
        categories = {each.field: each.names for each in tensors.categories}
        covariates = {
            "mappings": categories,
            "field_keys": list(categories),
            "n_cats_per_key": self.n_cats_per_cov,
        }
        numbers = {"columns": np.array(tensors.numbers, object)}
        return {
            "scvi_version": version("scvi-tools"),
            "model_name": "SCVI",
            "setup_args": {
                "layer": None,
                "batch_key": tensors.batch.field,
                "labels_key": tensors.labels.field,
                "size_factor_key": None,
                "categorical_covariate_keys": list(categories) or None,
                "continuous_covariate_keys": tensors.numbers or None,
            },
            "field_registries": {
                "X": _entry("X", None, genes, n_vars=self.n_vars, n_cells=self.n_obs),
                "batch": tensors.batch.entry("batch"),
                "labels": tensors.labels.entry("labels"),
                "size_factor": _entry(),
                "extra_categorical_covs": _covariates("categorical", covariates, len(categories)),
                "extra_continuous_covs": _covariates("continuous", numbers, len(tensors.numbers)),
            },
            "setup_method_name": "setup_anndata",
        }

    def train_dataloader(self) -> Loader:
        """The training cells, in a new order each epoch. Each rank gets its share."""
        return self._loader(self._train, device=self._device(), **self._for_training)

    def val_dataloader(self) -> Loader | list[Loader]:
        """The cells to validate on; or an empty list, which is Lightning's way to say none."""
        if self._valid is None:
            return []
        return self._loader(self._valid, shuffle="stored", device=self._device())

    def inference_dataloader(self, cells: Dataset | None = None, batch_size: int = 1024) -> Loader:
        """All cells in source order, for `model.get_latent_representation(dataloader=...)`.

        Every rank gets them all. The result can go straight to `daskload.add_fields`.

        Args:
            cells: By default, `dataset`. Others, such as a new study, are read `like` it.
            batch_size: The cells in a batch.
        """
        cells = self._cells if cells is None else cells.like(self._cells)
        _require_counts(cells, self._options["steps"])
        return self._loader(cells, batch_size=batch_size, shuffle=False, rank=0, world_size=1)

    def _loader(self, cells: Dataset, **options: Any) -> Loader:
        fields = [name for name in self._tensors.fields if name in cells.fields]
        return Loader(cells, fields=fields, transform=self._tensors, **self._options | options)

    def _device(self) -> torch.device | None:
        """Batches travel sparse, and are made dense where the model is."""
        return None if self.trainer is None else self.trainer.strategy.root_device


@dataclass(frozen=True)
class _Codes:
    """Numbers a field's values from 0, as scVI takes them."""

    field: str | None  # None: every cell has 0
    names: Any  # of the values, as an array
    integers: Tensor | None = None  # the values, ascending, if they are not categories
    null: int = -1  # the number of a cell without a value

    @classmethod
    def of(cls, datasets: list[Dataset], field: str | None, keyword: str) -> _Codes:
        if field is None:
            return cls(None, np.zeros(1, np.int64))
        found = [Classes.of(view_of(each), [field], keyword).levels[0] for each in datasets]
        values = np.unique(np.concatenate(found))
        categories = datasets[0].fields[field].categories
        if categories is None:
            return cls(field, values, torch.from_numpy(values.astype(np.int64)))
        if values[0] >= 0:
            return cls(field, np.array(categories, object))
        if keyword != "labels_key":
            raise InputError(
                f"Some cells of {datasets[0].url} have no value of {field!r}, and scVI needs one "
                f"for {keyword}. Choose another field, or leave those cells out with "
                f"dataset.where(pyarrow.compute.field({field!r}).is_valid())."
            )
        names = list(dict.fromkeys([*categories, _NO_LABEL]))
        return cls(field, np.array(names, object), null=names.index(_NO_LABEL))

    def __call__(self, batch: SparseBatch, device: torch.device) -> Tensor:
        """Gives a column. A new study's own batch is -1: scVI's encoder does not look at it."""
        if self.field is None or self.field not in batch.fields:
            code = 0 if self.field is None else self.null
            return torch.full((len(batch), 1), code, device=device)
        values = batch.fields[self.field].long()
        if self.integers is None:
            return torch.where(values < 0, self.null, values)[:, None]
        known = self.integers.to(device)
        places = torch.searchsorted(known, values).clamp(max=len(known) - 1)
        return torch.where(known[places] == values, places, self.null)[:, None]

    def entry(self, key: str) -> dict[str, Any]:
        state = {"categorical_mapping": self.names, "original_key": self.field or f"_scvi_{key}"}
        return _entry("obs", f"_scvi_{key}", state, **{f"n_{key}": len(self.names)})


@dataclass(frozen=True)
class _Tensors:
    """Turns a batch into the dict of dense tensors that scVI takes."""

    batch: _Codes
    labels: _Codes
    categories: list[_Codes]
    numbers: list[str]

    @property
    def fields(self) -> list[str]:
        coded = [each.field for each in (self.batch, self.labels, *self.categories) if each.field]
        return list(dict.fromkeys([*coded, *self.numbers]))

    def __call__(self, batch: SparseBatch) -> dict[str, Tensor]:
        counts = batch.dense_features().float()
        device = counts.device
        tensors = {
            "X": counts,
            "batch": self.batch(batch, device),
            "labels": self.labels(batch, device),
        }
        if self.categories:
            columns = [each(batch, device) for each in self.categories]
            tensors["extra_categorical_covs"] = torch.cat(columns, dim=1)
        if self.numbers:
            unknown = counts.new_full((len(batch),), torch.nan)
            columns = [batch.fields.get(name, unknown).float() for name in self.numbers]
            tensors["extra_continuous_covs"] = torch.stack(columns, dim=1)
        return tensors


def _entry(
    group: str | None = None, key: str | None = None, state: Any = None, **summary: int
) -> dict[str, Any]:
    """Describes one of scVI's inputs. Without a group, it is one that is not used."""
    place = {"attr_name": group, "attr_key": key} if group else {}
    return {"data_registry": place, "state_registry": state or {}, "summary_stats": summary}


def _covariates(kind: str, state: dict[str, Any], count: int) -> dict[str, Any]:
    entry = _entry("obsm", f"_scvi_extra_{kind}_covs", state) if count else _entry()
    return entry | {"summary_stats": {f"n_extra_{kind}_covs": count}}


def _train_and_valid(
    cells: Dataset, valid: Dataset | float, seed: int
) -> tuple[Dataset, Dataset | None]:
    if isinstance(valid, Dataset):
        return cells, valid.like(cells)
    if not (isinstance(valid, int | float) and 0 <= valid < 1):
        raise ValueError(f"valid is a Dataset, or a share from 0 to below 1; not {valid!r:.80}.")
    if valid == 0:
        return cells, None
    train, held_out = cells.split([1 - valid, valid], seed=seed)
    return train, held_out


def _names(keyword: str, given: Sequence[str] | None) -> list[str]:
    return field_names(keyword, given) if given else []


def _numbers(datasets: list[Dataset], fields: list[str]) -> list[str]:
    """Checks that these fields have a number for every cell. One NaN would spoil the model."""
    for dataset in datasets:
        view = view_of(dataset)
        for field in fields:
            type = field_type(view.segment, field)
            if type.kind != "number":
                raise ValueError(
                    f"continuous_covariate_keys takes numbers, and {field!r} is a {type}. For a "
                    "category, use categorical_covariate_keys."
                )
        for rows in view.scan(fields, lambda rows: rows) if fields else ():
            for field, column in rows.columns.items():
                is_finite = np.isfinite(np.asarray(column.values))
                if not is_finite.all():
                    raise InputError(
                        f"Row {rows.ids[is_finite.argmin()]} of {dataset.url} has no number in "
                        f'{field!r}, and scVI needs one. Convert it with a "fill", or leave it out.'
                    )
    return fields


def _require_counts(cells: Dataset, steps: Steps | None) -> None:
    """Looks at some cells of each study, since scVI would learn nonsense from other values."""
    for first_row, member in view_of(cells).members:
        start = 0
        for original in originals_of(member.segment):
            rows = member.row_set.within(start, original.n_source_rows)
            ids = first_row + start + rows.at(np.arange(min(len(rows), _N_SAMPLED)))
            start += original.n_source_rows
            if len(ids) and are_counts(apply(steps or [], cells.take(ids)[0]).data) is False:
                cure = "Pass only steps that choose genes. Or: " if steps else ""
                raise InputError(
                    f"scVI takes counts, and {member.segment.name} gives other values, as for the "
                    f"study of row {ids[0]}. {cure}{CHOOSE_COUNTS}."
                )
