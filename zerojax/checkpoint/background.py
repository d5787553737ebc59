"""The one thread that does a process's checkpoint I/O, in the order it was asked for.

So a load sees every save before it, whichever engine made it, and Orbax never meets a notebook's event loop.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import TypeVar

from zerojax.compat import before_threads_stop

T = TypeVar("T")


def submit(function: Callable[[], T]) -> concurrent.futures.Future[T]:
    return _thread().submit(function)


@functools.cache
def _thread() -> concurrent.futures.ThreadPoolExecutor:
    thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="zerojax-checkpoint")
    before_threads_stop(thread.shutdown)  # a program may end right after `save`
    return thread
