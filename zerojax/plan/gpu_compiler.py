"""XLA's GPU compiler on a machine that needs no GPU: whether its pieces are there, and devices to compile for."""

import contextlib
import ctypes
import importlib.metadata
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import topologies

from zerojax.data.cache import cache_home
from zerojax.plan.cards import Card
from zerojax.runtime.compat import load_cuda_plugin
from zerojax.runtime.machines import gpus_in_a_host

CUDNN_WITHOUT_A_GPU = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}
"""The compiler option for a program that calls cuDNN."""

_CUDNN = "9.19.0.56"  # as in the gpu-compiler extra; 9.29 rejects XLA's description of a device
_JAX = (0, 12, 1)  # the oldest that compiles with that cuDNN and no device; 0.12.0 needs cuDNN 9.23


def missing_pieces() -> list[str]:
    """Nothing if XLA's GPU compiler is installed, and otherwise all that this machine lacks, with the commands."""
    if sys.platform != "linux":
        return ["Linux, since XLA's GPU compiler runs nowhere else"]
    if _version("jax-cuda13-plugin") == jaxlib.__version__ and _version("nvidia-cuda-nvcc"):
        return []
    return [
        f"XLA's GPU compiler, about 5 GB: install zerojax's gpu-compiler extra, or {_install_command()}",
        *_missing_driver(),
    ]


def missing_for_cudnn() -> list[str]:
    """What a program that calls cuDNN's attention needs besides the compiler, and this machine lacks."""
    cudnn = _version("nvidia-cudnn-cu13")
    if jax.__version_info__ >= _JAX and _minor(cudnn) == _minor(_CUDNN):
        return _missing_driver()
    found = f"JAX {jax.__version__} and " + (f"cuDNN {cudnn}" if cudnn else "no cuDNN")
    return [
        f"JAX 0.12.1 and cuDNN 9.19 for the attention, where it has {found}: {_install_command()}",
        *_missing_driver(),
    ]


def devices(card: Card, count: int) -> list[Any]:
    """`count` GPUs that only the compiler knows. NVLink ends at each host."""
    load_cuda_plugin()
    each = gpus_in_a_host(count)
    described = card.target_config(_minor(_CUDNN))
    return topologies.get_topology_desc(
        platform="cuda", target_config=described, topology=f"{count // each}x1x{each}"
    ).devices


def _install_command() -> str:
    version = ".".join(map(str, max(jax.__version_info__, _JAX)))
    where = "with Python 3.12 or later, " if sys.version_info < (3, 12) else ""
    return f'{where}run pip install "jax[cuda13]=={version}" nvidia-cudnn-cu13=={_CUDNN}'


def _missing_driver() -> list[str]:
    """Loads it if it can. cuDNN then finds it in the process, so nobody has to set `LD_LIBRARY_PATH`."""
    prefix = cache_home() / "cuda"
    prefixes = filter(None, (str(prefix), os.environ.get("CONDA_PREFIX")))
    for library in ("libcuda.so.1", *(Path(each, "cuda-compat", "libcuda.so.1") for each in prefixes)):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(library))
            return []
    return [
        "NVIDIA's driver library libcuda.so.1, for cuDNN's attention: "
        f"run micromamba create -y -p {shlex.quote(str(prefix))} -c conda-forge cuda-compat"
    ]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, filter(None, version.split(".")[:2])))
