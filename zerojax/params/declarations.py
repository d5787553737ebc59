"""Reads what a model says of its parameters: which are tied, and what their Flax layers do with them."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from zerojax.params import equinox
from zerojax.params.spec import Matrix, MatrixForm, ParamInfo
from zerojax.params.trees import leaf_paths
from zerojax.sharding.axes import Dim
from zerojax.sharding.experts import ROUTED, expert_dims, is_routing


def describe(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, ParamInfo]:
    """Describes each parameter that has an entry in `shapes`. Only an NNX module knows of ties."""
    parameters = {path: ParamInfo((path,), shape, (None,) * len(shape), "unknown") for path, shape in shapes.items()}
    if not isinstance(model, nnx.Module):
        for path in equinox.linear_paths(model) & shapes.keys():
            last = len(shapes[path]) - 1
            parameters[path] = dataclasses.replace(parameters[path], form=Matrix((last,), (last - 1,)))
        return _with_experts(parameters)
    uses: dict[int, list[tuple[tuple[str, ...], Any, nnx.Variable]]] = {}
    for use in _walk(model, (), ()):
        uses.setdefault(id(use[2]), []).append(use)
    for same in uses.values():
        paths = [path for keys, _, variable in same for path in leaf_paths({"/".join(keys): variable})]
        names = [path for path in paths if path in shapes]
        if len(names) != 1:
            continue  # not a parameter, or a variable that holds several arrays
        name = names[0]
        declared = same[0][2].get_metadata()  # a PyTorch module's variables say what their layers would
        forms = [declared.get("form") or _form(layer, keys[-1], len(shapes[name])) for keys, layer, _ in same]
        form = min(forms, key=lambda form: (form != "no matrix", form == "unknown"))  # an embedding stays one
        dims = parameters[name].dims
        if len(dims) >= 2 and (declared.get("is_table") or any(isinstance(layer, nnx.Embed) for _, layer, _ in same)):
            dims = (*dims[:-2], Dim.VOCABULARY, None)
        dims, split_by = ((Dim.EXPERTS, *dims[1:]), "experts") if declared.get("is_of_experts") else (dims, None)
        options: dict[str, Any] = {key: declared[key] for key in ("is_frozen", "is_usual_target") if key in declared}
        options["split_by"] = split_by
        parameters[name] = ParamInfo((name, *(x for x in paths if x != name)), shapes[name], dims, form, **options)
    return _with_experts(parameters)


def _with_experts(parameters: dict[str, ParamInfo]) -> dict[str, ParamInfo]:
    """The parameters of a `MixtureOfExperts` are known by their paths, so that Linen and plain pytrees can hold one."""
    layers = tuple({path.partition(f"{ROUTED}/")[0] for path in parameters if f"/{ROUTED}/" in f"/{path}"})

    def described(path: str, info: ParamInfo) -> ParamInfo:
        ndim = len(info.shape)
        if not path.startswith(layers) or (dims := expert_dims(path, ndim)) is None:
            return info
        form: MatrixForm = "no matrix" if is_routing(path) else Matrix((ndim - 2,), (ndim - 1,))
        return dataclasses.replace(info, dims=dims, form=form, split_by="experts")

    return {path: described(path, info) for path, info in parameters.items()}


def _walk(node: Any, keys: tuple[str, ...], ancestors: tuple[Any, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Every `(keys, layer, variable)`. Flax's own iterators stop at the first path to a shared node."""
    if isinstance(node, nnx.Variable):
        yield keys, ancestors[-1], node
    elif (kind := nnx.graph.get_node_impl(node)) and not any(node is ancestor for ancestor in ancestors):
        for key, child in kind.node_dict(node).items():
            yield from _walk(child, (*keys, str(key)), (*ancestors, node))


def _form(layer: Any, attribute: str, ndim: int) -> MatrixForm:
    """Which dims of a layer's array form a matrix. They count from the end, as `nnx.vmap` adds dims in front."""

    def last(in_count: int, out_count: int) -> MatrixForm:
        split = ndim - out_count
        if split < in_count:
            return "unknown"
        return Matrix(tuple(range(split - in_count, split)), tuple(range(split, ndim)))

    if isinstance(layer, nnx.Embed):
        return "no matrix"
    if isinstance(layer, nnx.LoRA) or (isinstance(layer, nnx.Linear) and attribute == "kernel"):
        return last(1, 1)
    if attribute != "kernel":
        return "unknown"
    if isinstance(layer, nnx.LinearGeneral):
        return last(len(layer.in_features), len(layer.out_features)) if layer.out_features else "no matrix"
    if isinstance(layer, nnx.Einsum):
        inputs, kernel, outputs = re.split(",|->", layer.einsum_str)
        letters = list(enumerate(kernel, start=ndim - len(kernel)))
        sides = Matrix(*(tuple(dim for dim, letter in letters if letter not in side) for side in (outputs, inputs)))
        return sides if all(sides) and "." not in kernel else "unknown"
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        if getattr(layer, "feature_group_count", 1) > 1:
            return "no matrix"  # depthwise and grouped kernels are many small unrelated filters
        form = last(len(layer.kernel_shape) - 1, 1)
        if isinstance(form, Matrix) and getattr(layer, "transpose_kernel", False):  # [..., out, in]
            return Matrix((*form.in_dims[:-1], ndim - 1), (ndim - 2,))
        return form
    return "unknown"
