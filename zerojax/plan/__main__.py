import argparse
import json
import sys

import jax
import numpy as np
from flax import nnx

from zerojax.commands import run_command
from zerojax.config import Config
from zerojax.engine.settling import settle_batch
from zerojax.models import Llama, language_model_loss, resolve
from zerojax.plan import Plan, plan
from zerojax.plan.targets import parse_target
from zerojax.sharding.mesh import abstract_mesh
from zerojax.train.settings import trainer_config, with_model


def plan_training(config: Config, target: str) -> Plan:
    """The trainer's step. Rows are taken to hold several documents unless the data is the default text."""
    config = with_model(config)[0] if config.data.tokenizer else resolve(config)
    config = settle_batch(config, abstract_mesh(config.mesh, parse_target(target).devices, config.pipeline.stages))
    shape = config.batch.size, config.data.sequence_length
    dtypes = {"tokens": np.int32, "targets": np.int32, "mask": bool} | (
        {"segments": np.int32} if config.data.path else {}
    )
    batch = {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}
    return plan(
        lambda: Llama(config.model, nnx.Rngs(config.seed)), language_model_loss, config, batch=batch, target=target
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
