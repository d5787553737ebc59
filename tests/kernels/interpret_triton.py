"""Runs the Triton kernel in Triton's interpreter, which takes over the process it is in.

Its argument is a JSON list of `[size, dtype, p, has_nan]`. It prints one of `[norm, exact norm, blocks, turns]`.
"""

import json
import math
import os
import sys
import types

os.environ["TRITON_INTERPRET"] = "1"

import jax.numpy as jnp
import numpy as np
from triton.runtime import interpreter

from zerojax.kernels import norm_triton

# The interpreter copies PyTorch tensors to the host and back. These arrays are there already.
interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda *_: None


def run(size, dtype, p, has_nan):
    x = np.random.default_rng(size).standard_normal(size, np.float32).astype(jnp.dtype(dtype))
    x[-1] = -8  # the largest in magnitude, so that a maximum too depends on the last tile
    if has_nan:
        x[size // 2] = np.nan
    blocks, constants = norm_triton.launch_arguments(size, p)
    partials = np.zeros(blocks, np.int32 if p == math.inf else np.float32)
    pointers = [types.SimpleNamespace(data_ptr=lambda a=a: a.ctypes.data, dtype=a.dtype.name) for a in (x, partials)]
    norm_triton.power_sum_kernel[(blocks,)](*pointers, **constants)
    norm = partials.max().view(np.float32) if p == math.inf else partials.sum() ** (1 / p)
    return float(norm), np.linalg.norm(x.astype(np.float64), p), blocks, constants["iterations"]


print(json.dumps([run(*case) for case in json.loads(sys.argv[1])]))
