"""The parameters' roles in a manifest, by which a resumed run keeps the groups and the matrices that it began with."""

from collections.abc import Mapping

from zerojax.checkpoint.forms import logical_shapes
from zerojax.checkpoint.manifest import Manifest, MatrixRecord
from zerojax.optim.roles import guess
from zerojax.params.spec import Matrix, ParamInfo, Role, Roles


def recorded(roles: Roles) -> dict[str, MatrixRecord]:
    return {
        path: MatrixRecord(in_dims=matrix.in_dims, out_dims=matrix.out_dims, is_hidden=is_hidden)
        for path, (matrix, is_hidden) in roles.items()
        if matrix
    }


def saved_roles(manifest: Manifest, parameters: Mapping[str, ParamInfo]) -> Roles | None:
    """The roles of a run that has taken a step. None if it is of another model, which the load goes on to refuse."""
    shapes = logical_shapes(manifest)
    if any(shapes.get(path) != parameter.shape for path, parameter in parameters.items()):
        return None
    if manifest.roles is None:
        return guess(parameters, manifest.tables)
    return {path: Role(Matrix(x.in_dims, x.out_dims), x.is_hidden) for path, x in manifest.roles.items()}
