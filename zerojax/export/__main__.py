import argparse
import sys

from zerojax.export.run import export
from zerojax.models.folder_writer import DTYPES
from zerojax.runtime.commands import run_command


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m zerojax.export",
        description="Writes a run's model and tokenizer as a folder that transformers loads, with LoRA merged. "
        "A model of your own is written as safetensors files.",
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the trainer's run.dir, or any folder of checkpoints")
    parser.add_argument("out_dir", metavar="OUT_DIR")
    parser.add_argument("--step", type=int, help="by default the newest checkpoint's")
    parser.add_argument("--best", action="store_true", help="the checkpoint with the lowest held-out loss")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--ema", action="store_true", help="the moving average of the weights, from ema.decay")
    parser.add_argument("--adapters", action="store_true", help="only LoRA's adapters, as peft's folder or by path")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that OUT_DIR already holds")
    arguments = parser.parse_args(argv)
    return run_command(lambda: print(f"exported step {export(**vars(arguments))} to {arguments.out_dir}"))


if __name__ == "__main__":
    sys.exit(main())
