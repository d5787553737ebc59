"""Runs the Triton kernel in Triton's interpreter, which takes over the process it is in. Prints JSON."""

import json
import math
import os
import types

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
from triton.runtime import interpreter

from zerojax.kernels import norm_triton

# The interpreter copies PyTorch tensors to the host and back. These arrays are there already.
interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda *_: None
norm_triton._MAX_BLOCKS = 3  # so that blocks take several turns


def norm(x, p):
    blocks, constants = norm_triton.launch_arguments(x.size, p)
    partials = np.zeros(blocks, np.int32 if p == math.inf else np.float32)
    pointers = [types.SimpleNamespace(data_ptr=lambda a=a: a.ctypes.data, dtype=a.dtype.name) for a in (x, partials)]
    norm_triton.power_sum_kernel[(blocks,)](*pointers, **constants)
    return float(partials.max().view(np.float32) if p == math.inf else partials.sum() ** (1 / p))


results = []
for size in (1, 127, 129, 1025, 4097, 50000):
    x = np.random.default_rng(size).standard_normal(size, np.float32)
    for values in (x, np.where(np.arange(size) == size // 2, np.float32("nan"), x)):
        results += [(norm(values, p), np.linalg.norm(np.float64(values), p)) for p in (1, 2, math.inf)]
print(json.dumps(results))
