"""A fault in the cache of compiled kernels costs only the time to compile."""

import os

import pytest
from helpers import python

from daskload.core import jit

KERNEL = """
import sys, numpy as np
{preamble}
from daskload.core.jit import kernel

@kernel
def first(values):
    return values[0]

print([first(np.array([7], dtype)) for dtype in sys.argv[1:]], sum(first.stats.cache_hits.values()))
"""


@pytest.fixture
def run(tmp_path):
    def run(preamble=None, dtypes=("int32", "float64")):
        (tmp_path / "preamble.py").write_text(preamble or "")
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return python("-B", tmp_path / "script.py", *dtypes, env=environment)

    (tmp_path / "script.py").write_text(KERNEL.format(preamble="import preamble"))
    return run


def swap(one, other):
    """As when two processes that compile different signatures both take the first file."""
    one.write_bytes(other.read_bytes())


def flip(path, _):
    data = path.read_bytes()
    place = data.index(b"\x7fELF")
    path.write_bytes(data[:place] + bytes(64) + data[place + 64 :])


@pytest.mark.parametrize("damage", ["empty index", "swapped code", "damaged code"])
@pytest.mark.slow
def test_a_damaged_cache_is_a_miss_and_mends_itself(run, tmp_path, damage):
    assert run().stdout == "[7, 7.0] 0\n"
    (index,), code = tmp_path.rglob("*.nbi"), sorted(tmp_path.rglob("*.nbc"))
    if damage == "empty index":
        index.write_bytes(b"")
    else:
        (swap if damage == "swapped code" else flip)(*code)
    assert run().stdout == f"[7, 7.0] {int(damage != 'empty index')}\n"
    assert run().stdout == "[7, 7.0] 2\n"


@pytest.mark.parametrize(
    "preamble",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))",
        "import numba.core.ccallback, numba.core.caching as c; del c.FunctionCache",
        "import numba.core.caching as c; c.FunctionCache.__init__ = lambda *_: None",
    ],
    ids=["a full disk", "a renamed class", "renamed attributes"],
)
@pytest.mark.slow
def test_kernels_run_where_they_cannot_be_cached(run, preamble):
    done = run(preamble)
    assert done.stdout == "[7, 7.0] 0\n"
    assert done.stderr.count("cannot be cached") == ("del" not in preamble)


@pytest.mark.slow
def test_a_cached_kernel_loads_without_the_compiler_or_numbas_plug_ins(run):
    report = """
import atexit, sys, numba.core.entrypoints as plug_ins
atexit.register(lambda: print("numba.np.linalg" in sys.modules, plug_ins._already_initialized))
"""
    assert run(report).stdout == "[7, 7.0] 0\nTrue True\n"
    assert run(report).stdout == "[7, 7.0] 2\nFalse False\n"


@pytest.mark.parametrize(
    ("edited", "is_recompiled"),
    [
        ("storage.parquet.varints", True),
        ("core.packed_matrix", True),  # of which it uses only constants
        ("core.intrinsics", True),
        ("storage.parquet.encodings", False),  # which imports it
        ("core.arrays", False),  # which has no kernels
    ],
)
def test_an_edit_recompiles_only_the_kernels_that_may_use_it(monkeypatch, edited, is_recompiled):
    digest, source_of = jit._digest_of_helpers.__wrapped__, jit._source_of
    before = digest("daskload.storage.parquet.delta")
    monkeypatch.setattr(
        jit, "_source_of", lambda name: source_of(name) + "#" * (name == f"daskload.{edited}")
    )
    assert (digest("daskload.storage.parquet.delta") != before) == is_recompiled


@pytest.mark.integration
def test_a_cached_kernel_is_compiled_again_once_a_helper_has_changed(run):
    edit = """
from daskload.core import jit
source_of = jit._source_of
jit._source_of = lambda name: source_of(name) + ("#" if name == "daskload.core.jit" else "")
"""
    hits = [run(preamble, ["int32"]).stdout for preamble in ("", edit, edit)]
    assert hits == ["[7] 0\n", "[7] 0\n", "[7] 1\n"]
