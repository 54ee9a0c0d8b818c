"""Gives each request to remote storage a time limit, and retries those whose errors may pass."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

import tenacity

from daskload.core.errors import DaskloadError
from daskload.core.threads import POLL_SECONDS, check_cancelled, in_background, pause
from daskload.storage.errors import FailureKind, kind_of, retry_after

Result = TypeVar("Result")

PATIENCE_SECONDS = 120.0  # from the first failure
SILENCE_SECONDS = 20.0  # without a byte from the server
_SLOWEST_BYTES_PER_SECOND = 10**5  # for clients that cannot tell slow from silent
_BRIEF_SECONDS = 3.0
_WARNING_SECONDS = 30

logger = logging.getLogger("daskload")
_is_brief = ContextVar("is_brief", default=False)


@contextmanager
def briefly() -> Iterator[None]:
    """Give each request one short try."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Tries each request once and ignores its failure, as only the first error matters."""
    with briefly(), suppress(DaskloadError):
        yield


def with_retries(
    action: Callable[[], Result],
    describe: Callable[[BaseException], str],
    only: type[Exception] = Exception,
) -> Result:
    """Repeat `action` while its errors may pass. `describe` words one for the log."""
    first_failed = last_warned = float("-inf")
    backoff = tenacity.wait_exponential(0.1, max=5) + tenacity.wait_random(0, 0.2)

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, only) and kind_of(error) is FailureKind.PASSING

    def must_stop(state: tenacity.RetryCallState) -> bool:
        nonlocal first_failed
        first_failed = time.monotonic() if state.attempt_number == 1 else first_failed
        is_late = time.monotonic() - first_failed >= PATIENCE_SECONDS
        return is_late or _is_brief.get() or retry_after(_error(state)) > PATIENCE_SECONDS

    def warn(state: tenacity.RetryCallState) -> None:
        nonlocal last_warned
        if time.monotonic() - last_warned >= _WARNING_SECONDS:
            last_warned = time.monotonic()
            left = first_failed + PATIENCE_SECONDS - last_warned
            logger.warning("%s. Trying again for up to %.0f s.", describe(_error(state)), left)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=lambda state: max(backoff(state), retry_after(_error(state))),
        stop=must_stop,
        before_sleep=warn,
        sleep=pause,
        reraise=True,
    )(action)


def in_time(request: Callable[[], Result], n_bytes: int | None) -> Result:
    """Make one request, which is given up when it is cancelled or overdue.

    It runs on a thread of its own, because a client that waits in C, Java or Rust can be neither
    interrupted nor timed out. `n_bytes` is what it may move; None if the client has time limits.
    """
    check_cancelled()
    seconds = float("inf")
    if n_bytes is not None or _is_brief.get():
        least = _BRIEF_SECONDS if _is_brief.get() else 2 * SILENCE_SECONDS
        seconds = least + (n_bytes or 0) / _SLOWEST_BYTES_PER_SECOND
    deadline = time.monotonic() + seconds
    outcome = in_background(request, "request")
    try:
        while not wait([outcome], POLL_SECONDS).done:
            check_cancelled()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {seconds:.0f} s")
    finally:
        wait([outcome], 1)  # a write that is nearly done should not land after the clean-up
    return outcome.result()


def _error(state: tenacity.RetryCallState) -> BaseException:
    assert state.outcome is not None
    return state.outcome.exception() or BaseException()
