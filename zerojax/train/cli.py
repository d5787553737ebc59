"""The trainer's command line."""

import argparse
import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from zerojax.config import Config, load_config
from zerojax.config.loading import is_setting
from zerojax.errors import ZerojaxError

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
        from zerojax.train.loop import (
            train,
        )  # Grain takes seconds to import, and a typo should not wait for it

        with _plain_warnings():
            train(config)
    except ZerojaxError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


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
        description="Trains a Llama on text, and writes metrics.jsonl and layout.json in run.dir.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="CONFIG | key=value",
        help="YAML or JSON files and single settings, later over earlier; with no file, the tiny config",
    )
    return parser


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Warnings and log lines as one line each, on whatever `sys.stderr` is then: the progress bar swaps it."""

    def show(message: object, *_: object, **__: object) -> None:
        print(f"warning: {message}", file=sys.stderr)

    def instead_of_handlers(record: logging.LogRecord) -> bool:
        show(record.getMessage())
        return False

    log = logging.getLogger("zerojax")
    log.addFilter(instead_of_handlers)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        log.removeFilter(instead_of_handlers)
