"""Threads for NumPy, which releases Python's lock while it computes."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl


@contextlib.contextmanager
def side_by_side(most: int) -> Iterator[ThreadPoolExecutor]:
    """Gives up to so many threads. BLAS gets none of its own meanwhile, as they would compete."""
    with threadpoolctl.threadpool_limits(1, "blas"):
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, most))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
