import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

import jax

from zerojax.config import Config
from zerojax.engine.batches import resolve_batch
from zerojax.plan import plan, search
from zerojax.plan.targets import parse_target
from zerojax.runtime.commands import run_command
from zerojax.sharding.mesh import abstract_mesh
from zerojax.tasks import TaskSource, resolve_task
from zerojax.train.settings import trainer_config


def plan_training(config: Config, target: str, source: TaskSource = None, planner: Callable[..., Any] = plan) -> Any:
    """The plan for the trainer's step, or with `search` for the `planner`, its fastest layouts."""
    config, task = resolve_task(config, source, for_shapes_only=True)
    model, batch = task.builder(needs_values=False), config.batch
    if batch.rows_per_device:  # otherwise the size is given, and need not suit the config's own mesh
        batch = resolve_batch(batch, abstract_mesh(config.mesh, parse_target(target).devices, config.pipeline.stages))
    assert batch.size
    options = {"target": target, "optimizer": task.optimizer, "tokens_per_row": task.tokens_per_row}
    return planner(model, task.loss_fn, config, batch=task.batch_shapes(batch.size), **options)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m zerojax.plan",
        description="Compiles the trainer's step for GPUs or a TPU slice that are not there, says what it needs, "
        "and estimates its speed.",
        epilog="example: python -m zerojax.plan configs/llama3-8b.yaml --target v6e-16 optimizer.name=muon",
    )
    parser.add_argument("sources", nargs="*", metavar="CONFIG | key=value", help="as for python -m zerojax.train")
    parser.add_argument("--target", required=True, help="such as h100-8, t4-1, b200-64, v5p-128 or v6e-16")
    parser.add_argument("--task", metavar="MODULE:NAME", help="your own task, as for python -m zerojax.train")
    parser.add_argument("--search", action="store_true", help="find the fastest layouts that fit, as settings to paste")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args(argv)

    def command() -> None:
        config = trainer_config(arguments.sources, has_task=arguments.task is not None)
        result = plan_training(config, arguments.target, arguments.task, search if arguments.search else plan)
        print(json.dumps(result.as_json(), indent=2) if arguments.json else result)

    return run_command(command)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for a real TPU or GPU
    sys.exit(main())
