"""The scripts in pipelines/, run as a user would run them."""

import importlib
import json
import re
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import anndata
import numpy as np
import pandas as pd
import psutil
import pytest
import studies
import torch
from helpers import (
    ROOT,
    flat,
    free_port,
    python,
    row_ids,
    snapshot,
    wait_until,
)

from daskload.torch import Loader


def precision_at_1(output):
    return float(re.search(r"P@1 ([\d.]+)  P@3 [\d.]+  P@5 [\d.]+", output)[1])


@pytest.mark.slow
def test_the_demo_learns():
    output = python(ROOT / "pipelines/train.py", "--epochs", 5).stdout
    assert precision_at_1(output) > 80
    assert "rows/s" in output


@pytest.mark.slow
def test_bibtex_reaches_the_in_memory_score(real_data):
    train, test = (
        [real_data / f"bibtex/{part}_{name}.mtx" for name in "XY"] for part in ("train", "test")
    )
    assert (
        precision_at_1(
            python(ROOT / "pipelines/train.py", "--train", *train, "--test", *test).stdout
        )
        >= 62
    )


def logged_steps(folder):
    lines = flat(path.read_text().split("\n")[:-1] for path in folder.glob("rows-*.jsonl"))
    return [json.loads(line) for line in lines]


@pytest.mark.slow
def test_torchrun_killed_on_three_ranks_resumes_on_two(tmp_path):
    def torchrun(n_ranks, batch_size):
        launcher = [
            "--nproc-per-node",
            n_ranks,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
        ]
        flags = [
            "--data",
            tmp_path,
            "--epochs",
            2,
            "--batch-size",
            batch_size,
            "--checkpoint-every",
            7,
        ]
        flags += ["--log-rows", "--device", "cpu", "--hidden", 32]
        return [
            "-m",
            "torch.distributed.run",
            *launcher,
            ROOT / "pipelines/train_distributed.py",
            *flags,
        ]

    with subprocess.Popen([sys.executable, *map(str, torchrun(3, 8))]) as job:
        try:
            wait_until(lambda: len(logged_steps(tmp_path)) > 3 * 30 or job.poll() is not None, 240)
        finally:
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    with np.load(tmp_path / "checkpoint.npz") as saved:
        checkpoint = json.loads(saved["states"].item())
    assert (checkpoint["loader"]["epoch"], checkpoint["step"] >= 21) == (0, True)
    trained = [step for step in logged_steps(tmp_path) if step["step"] <= checkpoint["step"]]
    for log in tmp_path.glob("rows-*.jsonl"):
        log.unlink()
    assert precision_at_1(python(*torchrun(2, 50)).stdout) > 0
    rows = defaultdict(list)
    for step in trained + logged_steps(tmp_path):
        rows[step["epoch"]] += step["rows"]
    assert len(rows[0]) == len(set(rows[0])) == 9000
    assert sorted(rows[0]) == sorted(rows[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [4, 10, 13])
def test_lightning_resumes_exactly(dataset, tmp_path, monkeypatch, stop):
    import lightning

    monkeypatch.syspath_prepend(ROOT / "pipelines")
    from common import make_model
    from train_lightning import Classifier

    seen = []

    class Recorder(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(batch.row_ids.tolist())

    def fit(max_steps, checkpoint):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "saved", every_n_train_steps=stop
        )
        quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(
            max_epochs=3, max_steps=max_steps, callbacks=[Recorder(), saving], **quiet
        )
        trainer.fit(
            Classifier(make_model(dataset, 4), 0.01), Loader(dataset, 100), ckpt_path=checkpoint
        )

    fit(stop + 2, None)
    del seen[stop:]
    fit(-1, tmp_path / "saved.ckpt")
    uninterrupted = Loader(dataset, 100)
    assert seen == flat(row_ids(uninterrupted) for _ in range(3))


@pytest.mark.slow
def test_the_lightning_script(tmp_path):
    output = python(ROOT / "pipelines/train_lightning.py", "--data", tmp_path, "--epochs", 4).stdout
    assert precision_at_1(output) > 50


@pytest.fixture
def run(source, monkeypatch):
    """Runs a script in this process, which spares its imports."""
    monkeypatch.syspath_prepend(ROOT / "pipelines")

    def run(script, *flags):
        files = ["--train", source.features_path, source.labels_path]
        arguments = [script, *files, "--device", "cpu", "--hidden", 4, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        importlib.import_module(script).main()

    return run


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_script_saves_its_last_weights_and_resumes_to_the_same(run, tmp_path):
    def train(name, *flags):
        run("train_lightning", "--data", tmp_path / name, "--checkpoint-every", 5, *flags)
        saved = torch.load(tmp_path / name / "lightning.ckpt", weights_only=True)
        rate = saved["optimizer_states"][0]["param_groups"][0]["lr"]
        return saved["global_step"], rate, saved["state_dict"]

    step, rate, weights = train("unbroken", "--epochs", 2, "--learning-rate", 0.01)
    assert (step, rate) == (16, 0.01)
    train("resumed", "--epochs", 1, "--learning-rate", 0.01)
    shutil.copytree(tmp_path / "resumed", tmp_path / "slower")
    for _ in range(2):  # the second finds nothing to do
        resumed = train("resumed", "--epochs", 2)
        torch.testing.assert_close(resumed, (step, rate, weights), rtol=0, atol=0)
    assert train("slower", "--epochs", 2, "--learning-rate", 0.001)[:2] == (16, 0.001)


@pytest.mark.parametrize("script", ["train", "train_lightning"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("X.mtx", "%%MatrixMarket matrix coordinate real general\n1 60 1\n1 1 1\n"),
        ("X.svm", " 1:0.5 3:1\n"),
    ],
    ids=["no labels", "empty labels"],
)
def test_an_unlabelled_test_set_is_refused_before_training(run, tmp_path, script, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=f"{name} has none. Pass --test FEATURES LABELS"):
        run(script, "--data", tmp_path, "--test", tmp_path / name)


@pytest.mark.slow
def test_single_cell_without_cell_types(script, real_data, tmp_path):
    script("single_cell", real_data / "tenx/scanpy_v3_chr21", "--out", tmp_path, "--n-genes", 100)
    cells = anndata.read_h5ad(tmp_path / "atlas.h5ad")
    assert cells.obsm["X_pca"].shape == (cells.n_obs, 50)
    assert cells.obs["n_genes"].tolist() == (cells.X > 0).sum(1).A1.tolist()


@pytest.mark.slow
def test_the_daily_job(tmp_path):
    def run(n_days):
        flags = "--data", tmp_path, "--demo-days", n_days, "--last", 2, "--hidden", 64
        return python(ROOT / "pipelines/daily.py", *flags, "--epochs", 6).stdout

    first, before = run(2), snapshot(tmp_path)
    assert "Nothing to do" in run(2)
    assert snapshot(tmp_path) == before
    second = run(3)
    assert "going on from day-002" in second
    assert before.items() < snapshot(tmp_path).items()
    # It starts where it left off, on the same users, whom it has never trained on.
    assert precision_at_1(second) == pytest.approx(precision_at_1(first), abs=5)
    assert precision_at_1(second.partition("saved")[2]) > 80


@pytest.mark.slow
def test_clicks_are_learnt_in_place(tmp_path):
    def auc(*flags):
        return float(python(ROOT / "pipelines/clicks.py", *flags).stdout.split("AUC")[-1])

    assert auc() > 0.78
    # Half of the clicks go by the site, and half cannot be told from the other rows.
    rng = np.random.default_rng(0)
    site, day = rng.integers(4, size=20_000), rng.integers(9, 12, 20_000)
    table = pd.DataFrame(
        {"s": site, "n": 1.0, "day": day, "click": (site == 0) | (rng.random(20_000) < 1 / 3)}
    )
    table.astype({"click": "int8"}).to_parquet(tmp_path / "t", partition_cols=["day"])
    assert auc(tmp_path / "t", "--strings", "s", "--numbers", "n") == pytest.approx(0.75, abs=0.02)


@pytest.mark.slow
def test_three_studies_give_a_classifier_for_a_fourth(script, tmp_path):
    given = [
        f"{path},donor=donor,type=type" + (f",counts={counts}" if counts else "")
        for _, path, counts in studies.three(tmp_path)
    ]
    new = studies.as_cellxgene(studies.cells(4, range(59, 5, -1)))
    flags = ["--new", f"{studies.written(new, tmp_path / 'new.h5ad')},counts=raw/X"]
    flags += ["--out", tmp_path / "out", "--n-genes", 30, "--components", 5, "--epochs", 60]
    for _ in range(2):  # a rerun replaces its results
        output = script("single_cell", *given, *flags)
    assert "No gene that all studies have starts with MT-" in output  # the second lacks them
    assert float(re.findall(r"accuracy ([\d.]+)", output)[-1]) > 0.95

    found = anndata.read_h5ad(tmp_path / "out/new.h5ad")
    assert list(found.obs_names) == list(new.obs_names)
    assert (found.obs["predicted_type"] == new.obs["type"]).mean() > 0.95
    atlas = anndata.read_h5ad(tmp_path / "out/atlas.h5ad")
    assert atlas.obs["study"].nunique() == 3

    with pytest.raises(SystemExit, match="Leave out --max-mito"):
        script("single_cell", *given, *flags, "--max-mito", 0.2)
    with pytest.raises(SystemExit, match="holds another dataset"):
        script("single_cell", given[0], given[2], *flags)
    script("single_cell", given[0], given[2], *flags, "--max-mito", 0.2, "--overwrite")
    assert (anndata.read_h5ad(tmp_path / "out/atlas.h5ad").obs["mito_share"] <= 0.2).all()


@pytest.fixture
def script(monkeypatch, capsys):
    """Runs a script in this process, and gives what it printed."""
    monkeypatch.syspath_prepend(ROOT / "pipelines")

    def script(name, *flags):
        monkeypatch.setattr(sys, "argv", list(map(str, [name, *flags, "--device", "cpu"])))
        runpy.run_path(f"{ROOT}/pipelines/{name}.py", run_name="__main__")
        return capsys.readouterr().out

    return script


@pytest.mark.slow
def test_a_new_day_keeps_the_tags_ids_and_its_new_users(script, tmp_path):
    def run(day, tags):
        rows = [
            {"words": [ord(tag)], "tags": [tag], "user": f"{day}-{n}"}
            for n in range(300)
            for tag in tags
        ]
        pd.DataFrame(rows).to_parquet(file := tmp_path / f"day-{day}.parquet")
        return script("daily", file, "--data", tmp_path / "data", "--epochs", 20)

    run(1, "bcd")
    assert precision_at_1(run(2, "acd")) == 66.7  # before it trains; "a" is new
