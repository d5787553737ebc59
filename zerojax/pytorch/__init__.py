"""PyTorch modules and transformers' models as JAX functions. Only this package imports PyTorch.

`torch.export` turns a module into a graph of ATen operations that changes nothing in place, and torchax has a JAX
function for each of those.
"""

import importlib.util
import os

import jax

from zerojax.errors import ConfigError
from zerojax.runtime.compat import replacing

if missing := [name for name in ("torch", "torchax", "transformers") if not importlib.util.find_spec(name)]:
    raise ConfigError(f"translating PyTorch's code needs {', '.join(missing)}; run pip install 'zerojax[transformers]'")

import torch


def _ignore(*_: object) -> None:
    pass


# torchax's import would turn on telemetry, and add a device to PyTorch that libraries such as peft would then choose.
with (
    replacing(os.environ, ENABLE_RUNTIME_UPTIME_TELEMETRY="0"),
    replacing(vars(jax.config), update=_ignore),
    replacing(vars(torch.utils), rename_privateuse1_backend=_ignore),
    replacing(vars(torch), _register_device_module=_ignore),
):
    import torchax.view

for _kind in (torchax.tensor.Tensor, torchax.view.View):
    _kind.device = property(lambda _: torch.device("privateuseone", 0))  # that device, by PyTorch's own name for it
