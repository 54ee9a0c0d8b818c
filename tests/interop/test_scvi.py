"""scVI's whole ordinary use, on batches from a `DataModule`."""

import json

import anndata
import numpy as np
import pytest
import scvi
import studies
import torch
from helpers import python
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

import daskload
from daskload import InputError, steps
from daskload.torch.scvi import DataModule

QUIET = {"enable_progress_bar": False, "check_val_every_n_epoch": 1}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    cells = studies.cells(0, n_cells=3000)
    cells.obs["lane"] = 10 * (np.arange(3000) % 3)
    cells.obs["age"] = np.arange(3000) / 3000
    path = studies.written(cells, folder / "cells.h5ad")
    return anndata.read_h5ad(path), daskload.convert(path, folder / "data", fields=True)


@pytest.fixture(autouse=True)
def logs(tmp_path):
    scvi.settings.logging_dir = tmp_path


def model_for(module, **keywords):
    scvi.settings.seed = 0
    return scvi.model.SCVI(registry=module.registry, **keywords)


class Cells(Callback):
    """Notes each training batch by its cells' ages, which no two share."""

    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append((3000 * batch["extra_continuous_covs"][:, 0]).round().int().tolist())


def test_its_loss_is_that_with_scvis_own_loader(made):
    cells, dataset = made
    train, valid = dataset.split([0.9, 0.1])
    module = DataModule(train, "donor", "type", valid=valid)
    ours = model_for(module)
    ours.train(datamodule=module, max_epochs=8, **QUIET)

    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(cells, batch_key="donor", labels_key="type")
    theirs = scvi.model.SCVI(cells)
    pieces = {"external_indexing": [train.row_ids, valid.row_ids, np.array([], int)]}
    theirs.train(max_epochs=8, datasplitter_kwargs=pieces, **QUIET)
    for name in "elbo_train", "elbo_validation":
        found, expected = (model.history[name].to_numpy(float)[:, 0] for model in (ours, theirs))
        print(name, found[-1], expected[-1])
        assert len(found) == 8
        assert found[-1] < 0.95 * found[0]
        assert found[-1] == pytest.approx(expected[-1], rel=0.02)


def test_latent_vectors_are_in_source_order_and_a_saved_model_takes_an_export(made, tmp_path):
    _, dataset = made
    view = dataset.where([("age", ">", 0.2)])
    genes = steps.fit(view, [steps.HighlyVariable(20, flavor="seurat_v3")])
    covariates = {"categorical_covariate_keys": ["donor"], "continuous_covariate_keys": ["age"]}
    module = DataModule(
        view, "lane", "type", steps=genes, batch_size=256, drop_last=True, **covariates
    )
    model = model_for(module, encode_covariates=True, dispersion="gene-label")
    model.train(datamodule=module, max_epochs=2, early_stopping=True, **QUIET)
    latent = model.get_latent_representation(dataloader=module.inference_dataloader())
    model.save(tmp_path / "model")

    daskload.export(
        daskload.transform(view, tmp_path / "genes", genes), tmp_path / "a.h5ad", "h5ad"
    )
    cells = anndata.read_h5ad(tmp_path / "a.h5ad")
    with_cells = scvi.model.SCVI.load(tmp_path / "model", adata=cells)
    np.testing.assert_allclose(latent, with_cells.get_latent_representation(), atol=1e-5)
    assert list(with_cells.get_normalized_expression().columns) == list(cells.var_names)
    alone = scvi.model.SCVI.load(tmp_path / "model", adata=False)
    again = alone.get_latent_representation(dataloader=module.inference_dataloader(batch_size=77))
    np.testing.assert_allclose(latent, again, atol=1e-5)


def test_a_new_study_with_other_genes_and_donors_is_embedded(made, tmp_path):
    cells, dataset = made
    module = DataModule(dataset, "donor", valid=0)
    model = scvi.model.SCVI()  # which takes its sizes from the module
    model.train(datamodule=module, max_epochs=1, enable_progress_bar=False)
    new = cells[:50, ::-1].copy()
    new.obs["donor"] = "D9"
    path = studies.written(new, tmp_path / "new.h5ad")
    model.registry_ = module.registry
    known = model.get_latent_representation(dataloader=module.inference_dataloader())
    for name, fields in ("with", True), ("without", None):
        study = daskload.convert(path, tmp_path / name, fields=fields)
        found = model.get_latent_representation(dataloader=module.inference_dataloader(study))
        np.testing.assert_allclose(found, known[:50], atol=1e-5)


@pytest.mark.parametrize("when", [{"every_n_train_steps": 15}, {"every_n_epochs": 1}])
def test_a_resumed_run_gets_the_batches_that_were_left(made, tmp_path, when):
    def run(**keywords):
        module = DataModule(made[1], "donor", continuous_covariate_keys=["age"])
        saver = ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, enable_version_counter=False, **when
        )
        cells = Cells()
        keywords |= {"callbacks": [cells, saver], "enable_checkpointing": True}
        model_for(module).train(datamodule=module, max_epochs=2, **QUIET, **keywords)
        return cells.seen

    unbroken = run()
    n_done = when.get("every_n_train_steps", len(unbroken) // 2)
    assert run(ckpt_path=tmp_path / f"step={n_done}.ckpt") == unbroken[n_done:]


ON_TWO_RANKS = """
import json, sys
import scvi
from lightning.pytorch.callbacks import Callback
from daskload.torch.scvi import DataModule

seen = []

class Cells(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        seen.extend((3000 * batch["extra_continuous_covs"][:, 0]).round().int().tolist())

module = DataModule(sys.argv[1], "donor", continuous_covariate_keys=["age"])
model = scvi.model.SCVI(registry=module.registry)
model.train(
    datamodule=module, max_epochs=2, check_val_every_n_epoch=1, callbacks=[Cells()],
    accelerator="cpu", devices=2, strategy="ddp_find_unused_parameters_true",
)
latent = model.get_latent_representation(dataloader=module.inference_dataloader())
weight = float(model.module.px_r.sum())
with open(f"rank-{model.trainer.global_rank}.json", "w") as file:
    json.dump([seen, len(latent), weight], file)
model.trainer.strategy.barrier()
"""


def test_two_ranks_share_each_epoch(made, tmp_path):
    (tmp_path / "train.py").write_text(ON_TWO_RANKS)
    python("train.py", made[1].url, cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    train, _ = made[1].split([0.9, 0.1])
    for epoch in slice(1350), slice(1350, None):
        assert sorted(first[0][epoch] + second[0][epoch]) == train.row_ids.tolist()
    assert first[1:] == second[1:] == [3000, first[2]]


def test_a_batch_is_what_scvis_own_loader_gives(made):
    cells, dataset = made
    keys = {"batch_key": "lane", "labels_key": "type", "continuous_covariate_keys": ["age"]}
    keys["categorical_covariate_keys"] = ["donor", "type"]
    scvi.model.SCVI.setup_anndata(cells, **keys)
    theirs = next(iter(scvi.model.SCVI(cells)._make_data_loader(cells, batch_size=500)))
    ours = next(iter(DataModule(dataset, **keys).inference_dataloader(batch_size=500)))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        torch.testing.assert_close(tensor, theirs[name], check_dtype=name == "X")


def test_what_would_spoil_the_model_is_refused(made, tmp_path):
    logged = studies.as_scanpy(studies.cells(1))
    logged.obs["age"] = np.nan
    path = studies.written(logged, tmp_path / "logged.h5ad")
    other = daskload.convert(path, tmp_path / "logged", columns="X")
    with pytest.raises(InputError, match=r'logged gives other values.*"layers/counts"'):
        DataModule(daskload.concat([made[1], other], align="union"))
    with pytest.raises(InputError, match="Pass only steps that choose genes"):
        DataModule(made[1], steps=[steps.Log1p()])
    bare = daskload.convert(path, tmp_path / "bare", columns="layers/counts", fields=["age"])
    atlas = daskload.concat([made[1], bare], align="union", keep_fields=True)
    with pytest.raises(InputError, match="have no value of 'donor'"):
        DataModule(atlas, "donor")
    with pytest.raises(InputError, match=r"Row 30\d\d .* no number in 'age'"):
        DataModule(atlas, continuous_covariate_keys=["age"])
    *_, last = DataModule(atlas, labels_key="type").inference_dataloader()
    assert last["labels"][-1] == 3
