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
from zerojax.tasks import resolve_task
from zerojax.train.settings import trainer_config


def plan_training(config: Config, target: str) -> Plan:
    """The plan for the trainer's step."""
    config, task = resolve_task(config, for_shapes_only=True)
    rows = resolve_batch(
        config.batch, abstract_mesh(config.mesh, parse_target(target).devices, config.pipeline.stages)
    ).size
    assert rows
    return plan(
        lambda: task.build(needs_values=False), task.loss_fn, config, batch=task.batch_shapes(rows), target=target
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m zerojax.plan",
        description="Compiles the trainer's step for GPUs or a TPU slice that are not there, and says what it needs.",
        epilog="example: python -m zerojax.plan configs/llama3-8b.yaml --target v6e-16 optimizer.name=muon",
    )
    parser.add_argument("sources", nargs="*", metavar="CONFIG | key=value", help="as for python -m zerojax.train")
    parser.add_argument("--target", required=True, help="such as h100-8, t4-1, b200-64, v5p-128 or v6e-16")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args(argv)

    def command() -> None:
        result = plan_training(trainer_config(arguments.sources), arguments.target)
        print(json.dumps(result.as_json(), indent=2) if arguments.json else result)

    return run_command(command)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for a real TPU or GPU
    sys.exit(main())
