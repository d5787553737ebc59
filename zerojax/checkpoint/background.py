"""Runs all of a process's checkpoint I/O on one background thread, in the order of submission.

A load therefore sees every earlier save, whichever engine made it. The thread also keeps Orbax's use of asyncio
apart from a notebook's running event loop.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import TypeVar

from zerojax.runtime.compat import before_threads_stop

T = TypeVar("T")


def submit(function: Callable[[], T]) -> concurrent.futures.Future[T]:
    return _thread().submit(function)


@functools.cache
def _thread() -> concurrent.futures.ThreadPoolExecutor:
    thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="zerojax-checkpoint")
    before_threads_stop(thread.shutdown)  # a program may end right after `save`
    return thread
