#!/usr/bin/env bash
# Everything that needs an NVIDIA GPU, from a checkout. Goes on after a failure, and exits non-zero if there was one.
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" JAX_PLATFORMS=cuda,cpu
status=0
run() { echo "== $*" && "$@" || status=1; }

run python -m pytest -q -m gpu -o addopts=--import-mode=importlib
run python benchmarks/norm.py
run python benchmarks/muon.py --width 2048 --target 2
run python -m zerojax.train configs/tiny.yaml "run.dir=$(mktemp -d)" run.steps=30 checkpoint.every=0 optimizer.lr=1e-3 \
  model.layers=16 model.width=2048 model.heads=32 model.kv_heads=8 model.mlp_width=8192 model.remat=dots \
  batch.size=8 data.sequence_length=2048
exit $status
