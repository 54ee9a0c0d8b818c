"""A loop's threads end however the loop does. Each script would hang, so it has a process."""

import gc
import weakref

from helpers import python

from daskload.core import threads


def run(dataset, code):
    preamble = f"""
import gc, os, sys, threading, time, daskload
daskload.loading.stream._BUNDLE_BYTES = 1
def loop(**keywords):
    return iter(daskload.batches({dataset.url!r}, 1, buffer_bytes=1, **keywords))
"""
    done = python("-c", preamble + code, timeout=90)
    assert not done.stderr
    return done.stdout


def test_the_collector_may_close_a_loop_on_any_thread(dataset):
    code = """
from daskload.storage.stored_segment import StoredSegment
read, dropped = StoredSegment.read, threading.Event()
def collect_and_read(view, group, fields, **options):
    if threading.current_thread().name.startswith("daskload") and gc.collect():
        dropped.set()
    return read(view, group, fields, **options)
StoredSegment.read = collect_and_read
gc.disable()
gc.collect()
gc.freeze()  # so that collecting is quick
for _ in range(60):
    holder = [loop()]
    next(holder[0])
    holder.append(holder)
assert dropped.is_set()
del holder
gc.collect()
while threading.active_count() > 1:
    time.sleep(0.01)
print("ended")
"""
    assert run(dataset, code) == "ended\n"


def test_the_collector_does_not_wait_for_threads_that_wait_for_it(dataset):
    code = """
from daskload.storage.stored_segment import StoredSegment
read, may_read, n_reads = StoredSegment.read, threading.Event(), []
def read_the_second_window_late(view, group, fields, **options):
    n_reads.append(group)
    if len(n_reads) > 1:
        may_read.wait()
    return read(view, group, fields, **options)
StoredSegment.read = read_the_second_window_late
gc.disable()
holder = [loop(threads=1)]
holder.append(holder)
next(holder[0])
del holder
gc.collect()
may_read.set()
print("collected")
"""
    assert run(dataset, code) == "collected\n"


def test_a_loop_left_open_does_not_hold_up_the_exit(dataset):
    assert run(dataset, "print(len(next(batches := loop()).row_ids))") == "1\n"


def test_a_forked_child_is_told_to_start_its_own_loop(dataset):
    code = """
import warnings
warnings.filterwarnings("ignore", ".*fork")
next(batches := loop(cache="memory"))
if not os.fork():
    __import__("signal").alarm(60)
    try:
        list(batches)
    except daskload.DaskloadError as error:
        print(error, len(list(loop())))
    sys.exit()
os.wait()
print(len(list(batches)))
"""
    assert run(dataset, code).endswith("Start a new loop in the child process. 1000\n999\n")


def test_overlapping_pauses_still_free_garbage_and_the_last_restarts_the_collector(monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    monkeypatch.setattr(threads, "_SECONDS_BETWEEN_COLLECTIONS", 0)
    with threads.collector_paused():
        with threads.collector_paused():
            old = Cycle()
            gc.collect()  # which moves it to the oldest generation
            reference = weakref.ref(old)
            del old
        assert reference() is None
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_pause_leaves_off_a_collector_that_the_user_has_turned_off():
    gc.disable()
    try:
        with threads.collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
