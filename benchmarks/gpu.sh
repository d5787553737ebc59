#!/usr/bin/env bash
# Times zerojax beside its peers on one NVIDIA GPU, from a checkout, within ten minutes. See gpu.py, or pass --help.
cd "$(dirname "$0")/.." || exit
PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 exec python benchmarks/gpu.py "$@"
