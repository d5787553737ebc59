"""The trainer's command line."""

import argparse
import contextlib
import re
import traceback
from collections.abc import Sequence

import jax

from zerojax.errors import ZerojaxError
from zerojax.offload.limits import lift_pinned_limit
from zerojax.runtime.commands import run_command
from zerojax.runtime.compat import removing_unreadable_cache_entries
from zerojax.tasks import resolve_task
from zerojax.train import cluster
from zerojax.train.console import guarded_console
from zerojax.train.settings import as_yaml, trainer_config

_EXAMPLES = """\
examples:
  python -m zerojax.train configs/tiny.yaml
  python -m zerojax.train configs/tiny.yaml data.path=book.txt run.dir=runs/book optimizer.lr=1e-3
  python -m zerojax.train configs/smollm2.yaml data.path=examples.jsonl
  python -m zerojax.train --task examples/image_classifier.py:task configs/classifier.yaml
  JAX_NUM_CPU_DEVICES=4 python -m zerojax.train zero.stage=2 batch.microbatches=2 run.dir=runs/four

docs/config.md lists every key."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    with contextlib.nullcontext() if arguments.print_config else guarded_console(), removing_unreadable_cache_entries():
        return run_command(lambda: _train(arguments))


def _train(arguments: argparse.Namespace) -> None:
    has_task = arguments.task is not None
    config = trainer_config(arguments.sources, has_task=has_task)
    if arguments.print_config:
        print(as_yaml(resolve_task(config, arguments.task)[0], has_task=has_task), end="")
        return
    lift_pinned_limit(config.zero, offloads_layers=config.layers.offload or config.layers.remat == "auto")
    try:
        cluster.join(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.timeout)
        from zerojax.train.loop import run  # Grain takes seconds to import, and a typo should not wait for it

        run(config, arguments.timeout, arguments.task, arguments.logger, may_exit=True)
    except Exception as error:
        if jax.distributed.is_initialized():
            cluster.fail(_explain(error))
        raise


def _explain(error: Exception) -> str:
    """What one of several processes says as it fails."""
    if isinstance(error, ZerojaxError | OSError):
        return str(error)
    first_line = str(error).partition("\n")[0]
    if re.search(r"(?i)gloo|nccl|connection|UNAVAILABLE", first_line):
        return (
            f"process {jax.process_index()} lost a peer, which has died or cannot be reached; start all processes "
            f"again to resume from the last checkpoint ({first_line})"
        )
    return traceback.format_exc()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m zerojax.train",
        description="Trains a language model, or your own task, with metrics and checkpoints in run.dir. "
        "The same command again resumes.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="CONFIG | key=value",
        help="YAML, JSON or DeepSpeed files and single settings, later over earlier; with no file, the tiny config",
    )
    parser.add_argument("--task", metavar="MODULE:NAME", help="a zerojax.Task, or a function that returns one")
    parser.add_argument(
        "--logger",
        metavar="MODULE:NAME",
        action="append",
        default=[],
        help="a function of (step, metrics) that gets each step and evaluation; may be repeated",
    )
    parser.add_argument("--print-config", action="store_true", help="show the native config that results, and stop")
    cluster.add_flags(parser)
    return parser
