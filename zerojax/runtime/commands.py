"""What the commands share: errors without tracebacks, and warnings as single lines."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

from zerojax.errors import ZerojaxError


def run_command(command: Callable[[], object]) -> int:
    """The exit status of `command`. An error that is the user's or the machine's is printed; a bug is raised."""
    try:
        with _plain_warnings():
            command()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except (ZerojaxError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Warnings and log lines as one line each, on whatever `sys.stderr` is then: the progress bar swaps it."""

    def show(message: object, *_: object, **__: object) -> None:
        print(f"warning: {message}", file=sys.stderr)

    def instead_of_handlers(record: logging.LogRecord) -> bool:
        print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)
        return False

    log = logging.getLogger("zerojax")
    log.addFilter(instead_of_handlers)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        log.removeFilter(instead_of_handlers)
