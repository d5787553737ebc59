import argparse
import json
import sys

import jax

from zerojax.commands import run_command
from zerojax.config import Config
from zerojax.engine.batches import resolve_batch
from zerojax.plan import Plan, plan
from zerojax.plan.targets import parse_target
from zerojax.sharding.mesh import abstract_mesh
from zerojax.tasks import TaskSource, resolve_task
from zerojax.train.settings import trainer_config


def plan_training(config: Config, target: str, source: TaskSource = None) -> Plan:
    """The plan for the trainer's step."""
    config, task = resolve_task(config, source, for_shapes_only=True)
    rows = resolve_batch(
        config.batch, abstract_mesh(config.mesh, parse_target(target).devices, config.pipeline.stages)
    ).size
    assert rows
    model, batch = task.builder(needs_values=False), task.batch_shapes(rows)
    return plan(model, task.loss_fn, config, batch=batch, target=target, optimizer=task.optimizer)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m zerojax.plan",
        description="Compiles the trainer's step for GPUs or a TPU slice that are not there, and says what it needs.",
        epilog="example: python -m zerojax.plan configs/llama3-8b.yaml --target v6e-16 optimizer.name=muon",
    )
    parser.add_argument("sources", nargs="*", metavar="CONFIG | key=value", help="as for python -m zerojax.train")
    parser.add_argument("--target", required=True, help="such as h100-8, t4-1, b200-64, v5p-128 or v6e-16")
    parser.add_argument("--task", metavar="MODULE:NAME", help="your own task, as for python -m zerojax.train")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args(argv)

    def command() -> None:
        config = trainer_config(arguments.sources, has_task=arguments.task is not None)
        result = plan_training(config, arguments.target, arguments.task)
        print(json.dumps(result.as_json(), indent=2) if arguments.json else result)

    return run_command(command)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for a real TPU or GPU
    sys.exit(main())
