"""A PyTorch module as an NNX module: variables by its dotted names, and a call that runs its exported graph."""

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from zerojax.errors import ConfigError
from zerojax.params.spec import Matrix, MatrixForm
from zerojax.pytorch.attributes import export_stateless
from zerojax.pytorch.exporting import Exported
from zerojax.pytorch.guards import check_module
from zerojax.pytorch.running import jax_dtype, run, to_numpy, to_torch, torch_dtype
from zerojax.sharding.transfer import as_numpy

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_ONLY_FORWARD = "from_torch translates only the module's forward; wrap it in a module whose forward does that"


class Buffer(nnx.Variable):
    """A part of the model's state, such as a running mean."""


class Part(nnx.Module):
    """The variables of one of PyTorch's submodules."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(f"the loss calls a submodule, but {_ONLY_FORWARD}")


class Source:
    """A module without its weights, and the graphs that have been exported of it.

    Attributes:
        names: for each name that a parameter or a buffer has, the first, under which the model keeps it.
    """

    def __init__(self, module: torch.nn.Module, buffers: Mapping[str, torch.Tensor]) -> None:
        """Other buffers than these are constants of the graphs."""
        self.module, self.modes = module, [(each, each.training) for each in module.modules()]
        first: dict[int, str] = {}
        named = (*module.named_parameters(remove_duplicate=False), *buffers.items())
        self.names = {name: first.setdefault(id(tensor), name) for name, tensor in named}
        self.tensors = {name: tensor for name, tensor in named if self.names[name] == name}
        self._exported: dict[Any, Exported] = {}

    def exported(self, training: bool, types: tuple[Any, ...], inputs: tuple[Any, ...], arguments: Any) -> Exported:
        """In `training`, the parts that were in evaluation mode in a training module stay so."""
        if (key := (training, types, inputs, arguments)) not in self._exported:
            for each, own in self.modes:
                each.training = training and (own or not self.modes[0][1])
            self._exported[key] = self._export(dict(zip(self.tensors, types, strict=True)), inputs, arguments)
        return self._exported[key]

    def _export(self, tensors: dict[str, Any], inputs: tuple[Any, ...], arguments: Any) -> Exported:
        return export_stateless(self.module, tensors, inputs, arguments)

    def metadata(self, name: str) -> dict[str, Any]:
        """What a parameter's variable tells the engine."""
        path, _, leaf = name.rpartition(".")
        uses = (self.module.get_submodule(x.rpartition(".")[0]) for x, first in self.names.items() if first == name)
        is_table = any(isinstance(owner, torch.nn.Embedding) for owner in uses)
        form = "no matrix" if is_table else _form(self.module.get_submodule(path), leaf, self.tensors[name].ndim)
        return {"form": form, "is_table": is_table, "is_frozen": not self.tensors[name].requires_grad}


def _form(owner: torch.nn.Module, leaf: str, ndim: int) -> MatrixForm:
    if ndim > 1 and leaf == "weight" and isinstance(owner, _CONVOLUTIONS):
        return Matrix(tuple(range(1, ndim)), (0,)) if owner.groups == 1 else "no matrix"
    if ndim == 2 and isinstance(owner, torch.nn.Linear | torch.nn.MultiheadAttention | torch.nn.RNNBase):
        return Matrix((1,), (0,))
    return Matrix((0,), (1,)) if ndim == 2 and type(owner).__name__ == "Conv1D" else "unknown"  # GPT-2's


class TorchModel(nnx.Module):
    """Call it as you would the PyTorch module, with JAX's or NumPy's arrays in place of tensors."""

    def __init__(self, source: Source, values: Mapping[str, Any], seed: int) -> None:
        self.torch_source, self.deterministic = source, not source.module.training
        self.torch_rngs = nnx.Rngs(seed)
        for name, tensor in source.tensors.items():
            owner: Any = self
            for key in name.split(".")[:-1]:
                if key not in vars(owner):
                    setattr(owner, key, Part())
                owner = getattr(owner, key)
            is_parameter = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
            variable = nnx.Param(values[name], **source.metadata(name)) if is_parameter else Buffer(values[name])
            setattr(owner, name.rpartition(".")[2], variable)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        others: Any = tuple(... if isinstance(leaf, _ARRAYS) else (type(leaf), leaf) for leaf in leaves)
        arrays = [jnp.asarray(leaf) for leaf in leaves if isinstance(leaf, _ARRAYS)]
        # PyTorch does not mix dtypes, so all is float32, and the engine's autocast narrows the products.
        arrays = [x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]
        return self.run(_arguments(structure, others), arrays, training=not self.deterministic, dtype=jnp.float32)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a translated module has no {name}, since {_ONLY_FORWARD}")

    def run(
        self, arguments: Any, inputs: list[jax.Array], *, training: bool, dtype: Any = None, key: Any = None
    ) -> Any:
        """The module's result for the `arguments` made of these `inputs`. Its tensors get `dtype`, if given."""
        variables = dict(self.torch_variables())
        own = [jnp.asarray(variable.get_raw_value()) for variable in variables.values()]
        own = [x.astype(dtype) if dtype and jnp.issubdtype(x.dtype, jnp.floating) else x for x in own]
        types, given = (tuple((x.shape, torch_dtype(x.dtype)) for x in arrays) for arrays in (own, inputs))
        streams = getattr(self, "torch_rngs", None) if key is None else nnx.Rngs(key)
        result, written = run(self.torch_source.exported(training, types, given, arguments), own + inputs, streams)
        for index, variable in enumerate(variables.values()):
            if index in written:
                variable.set_raw_value(jax.lax.stop_gradient(written[index]).astype(variable.get_raw_value().dtype))
        return result

    def state_dict(self) -> dict[str, torch.Tensor]:
        """For the PyTorch module's `load_state_dict`. With several processes, all must call it."""
        source, variables = self.torch_source, dict(self.torch_variables())
        tensors = {
            name: to_torch(as_numpy(x.get_raw_value())).to(source.tensors[name].dtype) for name, x in variables.items()
        }
        return {name: tensors[source.names[name]] for name in source.module.state_dict() if name in source.names}

    def torch_variables(self) -> Iterator[tuple[str, nnx.Variable]]:
        return ((name, operator.attrgetter(name)(self)) for name in self.torch_source.tensors)


@functools.cache
def _arguments(structure: Any, others: tuple[Any, ...]) -> Callable[..., Any]:
    """Cached, since a graph is known by the function that makes its arguments."""

    def arguments(*tensors: torch.Tensor) -> Any:
        remaining = iter(tensors)
        return jax.tree.unflatten(structure, [next(remaining) if each is ... else each[1] for each in others])

    return arguments


def from_torch(module: torch.nn.Module, seed: int) -> TorchModel:
    check_module(module)
    named = dict(module.named_parameters()) | dict(module.named_buffers())
    stand_ins = {id(x): torch.nn.Parameter(x.detach().to("meta"), x.requires_grad) for x in module.parameters()}
    weightless = copy.deepcopy(module, stand_ins)
    source = Source(weightless, dict(weightless.named_buffers(remove_duplicate=False)))
    values = {name: to_numpy(named[name]).astype(jax_dtype(named[name].dtype)) for name in source.tensors}
    return TorchModel(source, values, seed)
