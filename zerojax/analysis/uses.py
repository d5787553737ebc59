"""The stacks that a loss scans over, and the large arrays that it closes over."""

from zerojax.graph.builder import carried_inputs
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Op, Value

_LARGE = 2**20  # bytes


def scanned_inputs(op: Op) -> list[Value]:
    """The inputs that `op` slices, if it is a scan of several trips."""
    return op.inputs[carried_inputs(op).stop :] if op.name == "scan" and op.params["length"] > 1 else []


def large_constants(flow: Dataflow) -> list[Value]:
    """The large arrays that the loss closes over. They are compiled into the step, whole on every device."""
    read = (value for op in flow.ops for value in op.inputs if value.constant is not None and value.nbytes >= _LARGE)
    return list({id(value.constant): value for value in read}.values())
