"""The commands, their help, and how they show errors."""

import inspect
import json
import re
import shlex
import shutil

import pytest
from click.testing import CliRunner
from helpers import parts_of, python

import daskload
from daskload.cli.main import main


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_convert_info_and_verify(source, tmp_path):
    flags = ["--labels", source.labels_path, "--seed", 4, "--part-bytes", "50kB", "--json"]
    facts = json.loads(run("convert", source.features_path, tmp_path, *flags).stdout)
    dataset = daskload.open_dataset(tmp_path)
    source.assert_stored_in(dataset)
    assert facts == json.loads(run("info", tmp_path, "--json").stdout)
    assert (facts["n_rows"], facts["n_feature_entries"], facts["shuffle_seed"]) == (
        1000,
        source.features.nnz,
        4,
    )
    assert "1,000, shuffled with seed 4" in run("info", tmp_path).stdout
    assert "is whole" in run("verify", tmp_path).stdout
    part = parts_of(dataset)[0]
    part.unlink()
    assert part.name in json.loads(run("verify", tmp_path, "--json", code=1).stdout)["error"]


def help_sections(*command):
    """The text under each heading of a command's help."""
    _, *pieces = re.split(r"(?m)^(\w[\w ]*):$", run(*command, "--help").stdout)
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def test_help_puts_every_command_in_a_group():
    sections = help_sections()
    assert list(sections) == [
        "Options",
        "Making a dataset",
        "Looking at one",
        "Using a model",
        "Passing it on",
        "Examples",
    ]
    listed = re.findall(r"(?m)^  ([a-z-]+)  +[A-Z]", "".join(list(sections.values())[1:]))
    assert sorted(listed) == sorted(main.commands)


def test_help_lists_each_flag_of_convert_once_and_in_a_group():
    flags = {
        title: re.findall(r"(?m)^  (--[a-z-]+)", text)
        for title, text in help_sections("convert").items()
    }
    assert "--label-columns" in flags["Labels"]
    assert flags["Other options"] == ["--dry-run", "--json", "--help"]
    expected = [p.opts[0] for p in main.commands["convert"].params if p.opts[0].startswith("--")]
    assert sorted(flag for group in flags.values() for flag in group) == sorted(
        [*expected, "--help"]
    )


@pytest.mark.parametrize("command", [[], ["convert"]])
def test_the_examples_in_help_run(command, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(source.features_path, "X.mtx")
    shutil.copy(source.labels_path, "Y.mtx")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/1.csv").write_text("a,b,clicked\n1,2,0\n3,0,1\n")
    (tmp_path / "test.svm").write_text("1 1:2.5 3:1\n")
    examples = re.findall(r"(?m)^  daskload (.*)", run(*command, "--help").stdout)
    assert len(examples) == 3
    for example in examples:
        run(*shlex.split(example))


def test_surplus_arguments_are_explained():
    message = run("info", "a", "b", "c", code=2).stderr
    assert "Got unexpected extra arguments (b c). If the shell expanded a glob" in message


def test_flags_mirror_the_keywords():
    flags = {parameter.name for parameter in main.commands["convert"].params}
    assert set(inspect.signature(daskload.convert).parameters) <= flags


@pytest.mark.integration
@pytest.mark.parametrize("flags", [[], ["--workers", "1"]])
def test_bad_input_is_a_message_with_no_traceback(tmp_path, flags):
    (tmp_path / "X.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 2 1\n0 1 1\n")
    done = python("-m", "daskload", "convert", "X.mtx", "out", *flags, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    message, advice = done.stderr.splitlines()
    assert "X.mtx, line 3 (byte 52): found '0 1 1'" in message
    assert advice == "On the command line: --feature-base 0"


def test_a_dry_run_predicts_the_conversion_and_writes_nothing(source, tmp_path):
    arguments = [
        "convert",
        source.features_path,
        tmp_path / "out",
        "--part-bytes",
        "20kB",
        "--range-bytes",
        "9kB",
    ]
    assert "scratch space" in run(*arguments, "--dry-run").stdout
    plan = json.loads(run(*arguments, "--dry-run", "--json").stdout)
    assert not (tmp_path / "out").exists()
    facts = json.loads(run(*arguments, "--json").stdout)
    assert (plan["n_entries"], plan["scratch_bytes"]) == (
        source.features.nnz,
        12 * source.features.nnz,  # a 32-bit key and a 64-bit value
    )
    assert abs(plan["assemble_tasks"] - facts["n_parts"]) <= 1
    assert 4 * source.features.nnz < facts["stored_bytes"] <= plan["output_bytes"]


def test_bench_prints_the_best_trial(dataset):
    result = json.loads(run("bench", dataset.url, "--seconds", 0.01, "--json").stdout)
    assert result["best"] == max(result["trials"], key=lambda trial: trial["rows_per_second"])
    assert len({(trial["threads"], trial["buffer_bytes"]) for trial in result["trials"]}) >= 4


def test_credentials_in_a_bad_flag_are_not_echoed():
    assert (
        "hunter2" not in run("info", "x", "--storage-options", "{secret: hunter2}", code=2).output
    )


def test_a_traceback_can_be_had(dataset, monkeypatch):
    monkeypatch.setattr(daskload, "open_dataset", lambda *_, **__: int("a slip"))
    assert "daskload --traceback info" in run("info", dataset.url, code=1).stderr
    with pytest.raises(ValueError, match="a slip"):
        run("--traceback", "info", dataset.url)
