"""Runs an exported graph on JAX's arrays."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
from torch.export.graph_signature import InputKind, OutputKind
from torchax.ops import mappings

from zerojax.errors import ConfigError
from zerojax.pytorch.exporting import Exported
from zerojax.pytorch.operations import OWN, RANDOM

_KEPT = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """It shares a CPU tensor's memory."""
    plain = tensor.detach().cpu()
    return plain.view(torch.int16).numpy().view(jnp.bfloat16) if plain.dtype == torch.bfloat16 else plain.numpy()


def to_torch(array: Any) -> torch.Tensor:
    host = np.array(array, order="C")
    return (
        torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
        if host.dtype == jnp.bfloat16
        else torch.from_numpy(host)
    )


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(mappings.t2j_dtype(dtype))


def torch_dtype(dtype: Any) -> torch.dtype:
    """PyTorch indexes, and takes labels, only in 64 bits."""
    return (
        torch.int64
        if jnp.issubdtype(dtype, jnp.integer) and dtype != jnp.uint8
        else mappings.j2t_dtype(np.dtype(dtype))
    )


def run(exported: Exported, arrays: Sequence[Any], draw: Any) -> tuple[Any, dict[int, jax.Array]]:
    """The module's result, and the new value of each of the `arrays` that it writes to. `draw` gives a random key."""
    program, given, known = exported.program, iter(enumerate(arrays)), dict[torch.fx.Node, Any]()
    signature, positions = program.graph_signature, dict[str, int]()
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            positions[node.name], known[node] = next(given)
        elif spec.kind == InputKind.TOKEN:  # which orders side effects
            known[node] = None
        elif node.users:
            constant = (
                program.constants[spec.target] if spec.target in program.constants else program.state_dict[spec.target]
            )
            known[node] = jnp.asarray(to_numpy(constant))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype")  # int64, which JAX narrows
        for node in (node for node in program.graph.nodes if node.op == "call_function"):
            arguments, options = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = _checked(node, exported, draw, arguments, dict(options))
    outputs = [
        *zip(signature.output_specs, torch.fx.map_arg(program.graph.output_node().args[0], known.get), strict=True)
    ]
    if lost := [x.target for x, _ in outputs if x.kind not in _KEPT]:
        raise ConfigError(f"the module writes to {lost[0]}, which is not in its state_dict")
    written = {positions[x.target]: value for x, value in outputs if x.kind == OutputKind.USER_INPUT_MUTATION}
    return exported.result([value for x, value in outputs if x.kind == OutputKind.USER_OUTPUT]), written


def _checked(node: torch.fx.Node, exported: Exported, draw: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """The results get the dtypes that PyTorch gives them, and must have its shapes."""
    if node.target is torch.ops.zerojax.call.default:
        return exported.functions[arguments[1]](*arguments[0]).astype(jax_dtype(arguments[3]))
    if node.target is operator.getitem or "_assert" in str(node.target):
        return operator.getitem(*arguments) if node.target is operator.getitem else None
    if "with_effects" in str(node.target) and "_linalg_check_errors" in str(arguments[1]):
        return None, None  # a singular matrix gives NaN

    def like(expected: Any, actual: Any) -> Any:
        if isinstance(expected, tuple | list):  # some, such as a layer norm's mean, are there only for autograd
            used = {user.args[1] for user in node.users if user.target is operator.getitem}
            return [like(each, actual[i]) if i in used or not used else None for i, each in enumerate(expected)]
        if not isinstance(expected, torch.Tensor):
            return actual
        if jnp.shape(actual) != tuple(expected.shape):
            raise ValueError(f"its result has the shape {jnp.shape(actual)}, and not {tuple(expected.shape)}")
        return jnp.asarray(actual).astype(jax_dtype(expected.dtype))

    try:
        if any(
            isinstance(size, torch.SymInt) for size in getattr(node.meta.get("val"), "shape", [node.meta.get("val")])
        ):
            raise ValueError("the size of its result depends on values")
        return like(node.meta.get("val"), _apply(node.target, draw, arguments, options))
    except Exception as error:
        path, kind = [*node.meta.get("nn_module_stack", {"": ("", "the module")}).values()][-1]
        place = (
            f"{path.removeprefix('module.')} ({kind.rpartition('.')[2]})" if "." in path else kind.rpartition(".")[2]
        )
        cause = " ".join(str(error).split())[:200]
        raise ConfigError(
            f"cannot translate {node.target} in {place}: {cause}; write it with other operations"
        ) from error


def _apply(op: Any, draw: Callable[[], jax.Array], arguments: Any, options: dict[str, Any]) -> Any:
    for name in ("device", "layout", "pin_memory", "memory_format", "non_blocking"):
        options.pop(name, None)
    if op in RANDOM:
        return RANDOM[op](draw, *arguments, **options)
    if op in OWN:
        return OWN[op](*arguments, **options)
    environment, is_random = _environment(), torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    with environment.override_property(prng=draw() if is_random else None), environment:
        found = environment._get_op_or_decomp(op)
        if found.is_jax_function:
            return found.func(*arguments, **options, **({"env": environment} if found.needs_env else {}))
        return environment.t2j_iso(environment.dispatch(op, (), *environment.j2t_iso((arguments, options))))


@functools.cache
def _environment() -> Any:
    with jax.ensure_compile_time_eval():
        return torchax.tensor.Environment()
