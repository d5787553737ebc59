"""Refuses a module that keeps state in plain attributes, which a graph would hold at their first values for ever.

Many modules write to attributes harmlessly, to cache a mask or to show a result. Only a second call tells those apart.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import OutputKind

from zerojax.errors import ConfigError, format_list
from zerojax.pytorch.exporting import Exported, export, tensors_in

_FIX = "which would not last from one step to the next; keep it in a buffer of a fixed shape, or in the batch"


def export_stateless(
    module: torch.nn.Module, tensors: Mapping[str, Any], inputs: Sequence[Any], arguments: Callable[..., Any]
) -> Exported:
    """As `export`. It leaves the module's attributes as they were."""
    with _watching(module) as changes:
        exported = export(module, tensors, inputs, arguments)
    if not any(changes):
        return exported
    types = [*tensors.values(), *inputs]

    class Twice(torch.nn.Module):
        def forward(self, *given: torch.Tensor) -> list[torch.Tensor]:
            for half in given[: len(types)], given[len(types) :]:
                own = dict(zip(tensors, half, strict=False))
                result = torch.func.functional_call(module, own, *arguments(*half[len(own) :]))
            return tensors_in(result)

    with _watching(module) as changes:
        program = export(Twice(), {}, types * 2, lambda *given: (given, {})).program
    if counters := [name for name, value in changes[-1].items() if isinstance(value, int | float)]:
        raise ConfigError(f"the module changes its attribute {counters[0]} in each call, {_FIX}")
    if not _sources(program).isdisjoint(program.graph_signature.user_inputs[len(tensors) : len(types)]):
        raise ConfigError(f"the module reads what its last call left in {format_list(changes[0], 3)}, {_FIX}")
    return exported


@contextlib.contextmanager
def _watching(module: torch.nn.Module) -> Iterator[list[dict[str, Any]]]:
    """Gives the attributes that each call has changed, with their new values, and changes them back in the end."""
    tables = [(name, table) for name, each in module.named_modules() for table in (vars(each), each._buffers)]
    first, changes = [dict(table) for _, table in tables], list[dict[str, Any]]()
    last, buffers = list(first), dict(module.named_buffers(remove_duplicate=False))  # the engine keeps those

    def note(*_: Any) -> None:
        changes.append({})
        for index, (name, table) in enumerate(tables):
            for key, value in table.items():
                path = f"{name}.{key}".lstrip(".")
                if not (path in buffers or _is_same(value, last[index].get(key))):
                    changes[-1][path] = value
            last[index] = dict(table)

    hook = module.register_forward_hook(note)
    try:
        yield changes
    finally:
        hook.remove()
        for (_, table), values in zip(tables, first, strict=True):
            table.clear()
            table.update(values)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (isinstance(new, int | float) and isinstance(old, int | float) and new == old)


def _sources(program: torch.export.ExportedProgram) -> set[str]:
    """The names of all the nodes on which the module's result depends."""
    found = {spec.arg.name for spec in program.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT}
    for node in reversed(program.graph.nodes):
        found.update(each.name for each in node.all_input_nodes if node.name in found)
    return found
