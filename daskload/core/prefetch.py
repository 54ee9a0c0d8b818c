"""Run an iterator ahead of its consumer, on a thread."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def ahead(items: Iterator[Item], *, depth: int) -> Generator[Item, None, None]:
    """Yield `items`, none of which is None, keeping up to `depth` ready.

    An exception reaches the consumer in its turn. Closing the generator ends the thread.
    """
    thread = ThreadPoolExecutor(1, thread_name_prefix="daskload-ahead")
    try:
        pending = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
