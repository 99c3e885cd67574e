"""Running many requests, or many scrypt checks, side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Enough to hide a laptop's round trips, and few enough to be no burden on the API server.
REQUESTS_AT_ONCE = 16


def in_parallel(action: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map` in threads. Few items are queued at a time, so a failure stops the rest."""
    pool = ThreadPoolExecutor(threads)
    queued: deque[Future[R]] = deque()
    try:
        for item in items:
            queued.append(pool.submit(action, item))
            if len(queued) > 4 * threads:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a dead server.
        raise
    pool.shutdown()
