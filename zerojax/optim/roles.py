"""Which parameters are Muon's matrices before any rule applies: by the traced loss, or without one by a guess."""

import re
from collections.abc import Collection, Mapping

from zerojax.params.spec import Matrix, ParamInfo, Role, Roles

_NOT_HIDDEN = re.compile(
    r"embed|lm_head"
    r"|(^|[/_])(bias|scale|gamma|beta)$"
    r"|(norm|(^|/)ln)(_?[0-9f]+)?(/(weight|offset|w|g|b))?$",
    re.IGNORECASE,
)


def from_trace(parameters: Mapping[str, ParamInfo], traced: Roles) -> dict[str, Role]:
    """The roles that the loss's products show, with what the model's layers declare and no product can show."""
    roles = {}
    for path, parameter in parameters.items():
        declared = parameter.form if isinstance(parameter.form, Matrix) else None
        matrix, is_hidden = traced.get(path, Role())
        if parameter.split_by == "experts":  # whose products are kernels that differ by layout
            matrix, is_hidden = declared, True
        # Layers that `nnx.vmap` runs on one input look like one wide layer, and a kernel hides its dims.
        elif declared and (matrix is None or set(declared.dims) < set(matrix.dims)):
            matrix = declared
        if matrix and parameter.form != "no matrix":
            roles[path] = Role(matrix, is_hidden)
    return roles


def guess(parameters: Mapping[str, ParamInfo], tables: Collection[str] = ()) -> dict[str, Role]:
    """The roles by layer types, shapes and names. Above rank 2, a shape does not say which dims form a matrix.

    Checkpoints that record no roles were trained with exactly these, and list the `tables`.
    """
    return {
        path: role
        for path, role in first_guess(parameters).items()
        if path not in tables and (isinstance(parameters[path].form, Matrix) or len(parameters[path].shape) == 2)
    }


def first_guess(parameters: Mapping[str, ParamInfo]) -> dict[str, Role]:
    """The roles for which an engine makes its state before it has read the loss. No update ever follows them."""
    roles = {}
    for path, parameter in parameters.items():
        if (ndim := len(parameter.shape)) >= 2 and parameter.form != "no matrix":
            matrix = parameter.form if isinstance(parameter.form, Matrix) else Matrix((ndim - 2,), (ndim - 1,))
            roles[path] = Role(matrix, not is_named_as_no_matrix(parameter))
    return roles


def is_named_as_no_matrix(parameter: ParamInfo) -> bool:
    """Whether one of its paths is that of a bias, a norm, an embedding or a language model's head."""
    return any(map(_NOT_HIDDEN.search, parameter.paths))
