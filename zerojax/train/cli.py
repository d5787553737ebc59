"""The trainer's command line."""

import argparse
import contextlib
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from zerojax.config import Config, load_config
from zerojax.config.loading import is_setting
from zerojax.errors import ConfigError, ZerojaxError
from zerojax.train import cluster

_DEFAULT_ROWS = 16
_EXAMPLES = """\
examples:
  python -m zerojax.train configs/tiny.yaml
  python -m zerojax.train configs/tiny.yaml data.path=book.txt run.dir=runs/book optimizer.lr=1e-3
  JAX_NUM_CPU_DEVICES=4 python -m zerojax.train zero.stage=2 batch.microbatches=2 run.dir=runs/four

docs/config.md lists every key."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    try:
        config = trainer_config(arguments.sources)
        if not 0 < arguments.timeout < 1e6:
            raise ConfigError(f"--timeout should be a positive number of seconds; got {arguments.timeout:g}")
        cluster.join(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.timeout)
        from zerojax.train.loop import train  # Grain takes seconds to import, and a typo should not wait for it

        with _plain_warnings():
            train(config, arguments.timeout)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        message = _explain(error)
        if jax.distributed.is_initialized():
            cluster.fail(message or traceback.format_exc())
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str | None:
    """The message for an error that is the user's or the machine's, and None for a bug."""
    if isinstance(error, ZerojaxError | OSError):
        return str(error)
    first_line = str(error).partition("\n")[0]
    if jax.distributed.is_initialized() and re.search(r"(?i)gloo|nccl|connection|UNAVAILABLE", first_line):
        return (
            f"process {jax.process_index()} lost a peer, which has died or cannot be reached; start all processes "
            f"again to resume from the last checkpoint ({first_line})"
        )
    return None


def trainer_config(sources: Sequence[str]) -> Config:
    """The config of a command line. Settings without a file apply to the tiny config."""
    config = load_config(_shipped("tiny.yaml") if all(map(is_setting, sources)) else None, *sources)
    return load_config(
        config, {"batch": {"size": config.batch.size or _DEFAULT_ROWS}, "run": {"steps": config.run.steps}}
    )


def _shipped(name: str) -> Path:
    package = Path(__file__).parent.parent
    installed = package / "configs" / name  # a wheel carries the checkout's configs/ here
    return installed if installed.exists() else package.parent / "configs" / name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m zerojax.train",
        description="Trains a Llama on text, with metrics and checkpoints in run.dir. The same command again resumes.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="CONFIG | key=value",
        help="YAML or JSON files and single settings, later over earlier; with no file, the tiny config",
    )
    hosts = parser.add_argument_group("several hosts", "Found without these flags on TPU pods, Slurm and Open MPI.")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num-processes", type=int, metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I", help="from 0 to N-1")
    hosts.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="how long to wait for a late process (default 300)",
    )
    return parser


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
