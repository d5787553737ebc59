#!/usr/bin/env bash
# Everything that needs an NVIDIA GPU, from a checkout. Goes on after a failure, and exits non-zero if there was one.
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" JAX_PLATFORMS=cuda,cpu
status=0
run() { echo "== $*" && "$@" || status=1; }

run python -m pytest -q -m gpu -o addopts=--import-mode=importlib
run python benchmarks/norm.py
run python benchmarks/muon.py --width 2048 --target 2 --rounds 20 --layout replicated --torch
run python benchmarks/step_gpu.py
run python -m zerojax.train "run.dir=$(mktemp -d)" run.steps=30 precision.compute=float16 zero.offload_optimizer=true
exit $status
