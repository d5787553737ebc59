"""The arithmetic and the memory traffic of one kernel in a program that XLA has compiled for GPUs."""

import math
import re
from typing import NamedTuple

from zerojax.compiler.hlo import Module, Operation

_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # with the position of the operand that they write


class Arithmetic(NamedTuple):
    flops: float
    dtype: str  # of the operands
    is_attention: bool = False


def arithmetic(op: Operation, module: Module) -> list[Arithmetic]:
    """Its matrix products. Other arithmetic takes less time than its memory traffic does."""
    if inside := module.inside(op):
        return [part for each in inside for part in arithmetic(each, module)]
    operands = [each.results[0] for each in op.operands if each.results]
    if op.opcode == "dot" or (op.opcode == "custom-call" and 'target="__cublas' in op.text):
        summed = _numbers_after(r"lhs_contracting_dim\w*", op.text)
        flops = 2 * math.prod(op.results[0].shape) * math.prod(operands[0].shape[dim] for dim in summed)
        return [Arithmetic(flops, operands[0].dtype)]
    if op.opcode != "custom-call":
        return []
    if 'target="__cudnn$fmha' in op.text:
        # Two products forward and five backward. A causal mask leaves half of the scores.
        products, is_causal = 5 if "Backward" in op.text else 2, bool(re.search(r'"mask_type": ?"\w*CAUSAL', op.text))
        scores = math.prod(_numbers_after('"dimensions', op.text)) / (1 + is_causal)
        return [Arithmetic(2 * products * scores * operands[0].shape[-1], operands[0].dtype, is_attention=True)]
    if 'target="__cudnn$conv' in op.text:
        return [Arithmetic(_convolution_flops(op), operands[0].dtype)]
    matrices = sorted((x for x in (*operands, *op.results) if len(x.shape) > 1), key=lambda x: len(x.shape))
    if 'target="mosaic_gpu' in op.text and [len(x.shape) for x in matrices[1:]] in ([2, 3], [2, 2, 2, 3]):
        # A grouped product, or the gradient of its matrices, whose first operand has all the rows.
        return [Arithmetic(2 * matrices[0].shape[0] * math.prod(matrices[-1].shape[1:]), matrices[0].dtype)]
    return []


def bytes_moved(op: Operation, module: Module) -> float:
    """What it reads and writes. A slice reads only its part of an array, and an update writes only its part."""
    if inside := module.inside(op):
        return sum(_read_from(each) for each in inside if each.opcode == "parameter") + _written_by(inside[-1])
    if op.opcode in _SLICES or op.opcode in _UPDATES:
        return 2 * _written_by(op)
    return op.nbytes + sum(each.nbytes for each in op.operands)


def _read_from(source: Operation) -> float:
    def by(user: Operation) -> float:
        if user.opcode == "bitcast":
            return _read_from(user)
        if user.operands[0] is source and (user.opcode in _SLICES or user.opcode in _UPDATES):
            return user.nbytes if user.opcode in _SLICES else 0
        return source.nbytes

    return min(source.nbytes, sum(map(by, source.users))) if source.users else source.nbytes


def _written_by(op: Operation) -> float:
    if op.opcode in ("tuple", "bitcast"):
        return sum(map(_written_by, op.operands))
    return op.operands[_UPDATES[op.opcode]].nbytes if op.opcode in _UPDATES else op.nbytes


def _convolution_flops(op: Operation) -> float:
    """The labels are always those of the forward convolution, whichever of its three arrays the call computes."""
    first, second, result = (each.results[0].shape for each in (*op.operands[:2], op))
    kernel, outputs = (second, result)
    if "BackwardInput" in op.text or "BackwardFilter" in op.text:
        kernel, outputs = (second, first) if "BackwardInput" in op.text else (result, second)
    labels = re.findall(r"dim_labels=\w+?_(\w+)->", op.text)[0]
    return 2 * math.prod(outputs) * math.prod(kernel) / kernel[labels.index("o")]


def _numbers_after(key: str, text: str) -> list[int]:
    """The list under `key`, which is an attribute of the instruction or a field of its JSON."""
    return [*map(int, re.findall(r"\d+", re.findall(rf'{key}"?[=:] ?[\[{{]([^\]}}]*)', text)[0]))]
