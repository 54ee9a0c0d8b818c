"""The commands train, evaluate and predict: with kills, ranks and real data."""

import json
import shutil
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from cli.test_cli import run
from helpers import free_port, python, read_mtx, signalled
from tagged import converted, documents, written

from daskload.torch import Tagger
from daskload.torch.tagger import training

QUICK = "--hidden", 16, "--epochs", 3, "--device", "cpu"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    converted(documents(3000, 300, 0), folder)
    written(documents(200, 300, 1), folder / "test.tsv")
    run("train", folder / "train", folder / "unbroken.bin", *QUICK)
    return folder


def test_the_three_commands(folder, tmp_path):
    model, test = folder / "unbroken.bin", folder / "test.tsv"
    scores = json.loads(run("evaluate", model, test, "--json").stdout)
    assert scores == Tagger.load(model).evaluate(test)
    shown = dict(line.split() for line in run("evaluate", model, test).stdout.splitlines())
    assert len(shown) == 11
    assert shown == {name: f"{100 * scores[name]:.1f}" for name in shown}

    assert "200 rows" in run("predict", model, test, tmp_path / "tags", "-k", 1).stdout
    found, truth = pd.read_parquet(tmp_path / "tags"), pd.read_csv(test, sep="\t")["tags"]
    hits = [tag in tags.split("|") for [tag], tags in zip(found["labels"], truth, strict=True)]
    assert np.mean(hits) == pytest.approx(scores["precision@1"])
    assert np.mean(hits) > 0.9


def test_nothing_is_replaced_unasked(folder, tmp_path):
    assert "--overwrite" in run("train", folder / "train", folder / "unbroken.bin", code=1).stderr
    assert "is a folder" in run("train", folder / "train", folder / "train", code=1).stderr
    run("predict", folder / "unbroken.bin", folder / "test.tsv", tmp_path / "tags")
    again = run("predict", folder / "unbroken.bin", folder / "test.tsv", tmp_path / "tags", code=1)
    assert "overwrite" in again.stderr


@pytest.fixture
def interrupted(folder, tmp_path, monkeypatch):
    """Gives the command that Ctrl-C has stopped, in its second epoch."""
    command = "train", folder / "train", tmp_path / "model.bin", *QUICK
    save = training.Training._save

    def save_and_stop(self, file):
        if self._done > 1.5:
            save(self, file)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(training.Training, "_save", save_and_stop)
        run(*command, code=1)
    return command


def test_the_same_command_resumes_to_the_same_model(interrupted, folder, tmp_path):
    assert "after 1.5" in run(*interrupted).stderr
    assert (tmp_path / "model.bin").read_bytes() == (folder / "unbroken.bin").read_bytes()
    assert [file.name for file in tmp_path.iterdir()] == ["model.bin"]


def test_another_runs_checkpoint_is_kept_until_it_is_given_up(interrupted, tmp_path):
    other = converted(documents(3000, 300, 5), tmp_path)
    for command in [
        (*interrupted, "--seed", 1),
        (*interrupted, "--epochs", 4),
        ("train", other.url, *interrupted[2:]),
    ]:
        assert "other data, or with other options" in run(*command, code=1).stderr
    assert "Resuming" not in run(*interrupted, "--seed", 1, "--overwrite").stderr


def killing(command, nth):
    """A script that runs the command, and is killed once it has stored so many checkpoints."""
    return f"""{signalled("checkpoint", nth, method="move_to")}
from daskload.cli.main import main
from daskload.torch.tagger import training
training._CHECKPOINT_SECONDS = 0
main({list(map(str, command))})
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_model(folder, tmp_path):
    command = "train", folder / "train", tmp_path / "model.bin", *QUICK
    for nth in 20, 60:
        assert python("-c", killing(command, nth), check=False).returncode == -signal.SIGKILL
    assert "Resuming" in run(*command).stderr
    assert (tmp_path / "model.bin").read_bytes() == (folder / "unbroken.bin").read_bytes()


@pytest.mark.slow
def test_two_ranks_train_one_model_and_resume_it(folder, tmp_path):
    def torchrun(*program, check=True):
        ranks = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
        return python("-m", "torch.distributed.run", *ranks, *program, check=check)

    whole, resumed = (("train", folder / "train", tmp_path / name, *QUICK) for name in "ab")
    assert torchrun("-m", "daskload", *whole).stderr.count("on 2 ranks") == 1
    assert Tagger.load(tmp_path / "a").evaluate(folder / "test.tsv")["precision@1"] > 0.9

    (tmp_path / "killed.py").write_text(killing(resumed, 60))
    assert torchrun(tmp_path / "killed.py", check=False).returncode
    apart = "daskload train $0 $1/$RANK/b --hidden 16 --epochs 3 --device cpu"
    (tmp_path / "0").mkdir()
    shutil.copy(tmp_path / "b.checkpoint", tmp_path / "0")
    shell = "--no-python", "sh", "-c", f"{sys.executable} -m {apart}", folder / "train", tmp_path
    assert "different checkpoints" in torchrun(*shell, check=False).stderr
    assert "Resuming" in torchrun("-m", "daskload", *resumed).stderr
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.slow
def test_bibtex_as_a_matrixmarket_pair(real_data, tmp_path):
    files, model = real_data / "bibtex", tmp_path / "model.bin"
    run("convert", files / "train_X.mtx", tmp_path / "train", "--labels", files / "train_Y.mtx")
    run("train", tmp_path / "train", model, "--device", "cpu")
    labels = "--labels", files / "test_Y.mtx"
    scores = json.loads(run("evaluate", model, files / "test_X.mtx", *labels, "--json").stdout)
    run("predict", model, files / "test_X.mtx", tmp_path / "tags")
    best = np.stack(pd.read_parquet(tmp_path / "tags")["labels"])[:, :1]
    hits = np.take_along_axis(read_mtx(files / "test_Y.mtx").toarray(), best, 1)
    assert hits.mean() == pytest.approx(scores["precision@1"])
    assert hits.mean() >= 0.635
