"""What XLA's GPU compiler makes of a step with `precision.float8`."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

from tests.plan.programs import LENGTH, WIDTH, compiled, matching
from zerojax.compiler.hlo import instructions
from zerojax.plan import plan

pytestmark = pytest.mark.gpu_compiler

FLOAT8 = ["precision.float8=true", "optimizer.norm_backend=xla"]


def multiplications(program):
    """How many the products with two float8 operands do on a device in a step, forward and with gradients."""
    types = {
        found[1]: (found[2], [*map(int, found[3].split(","))])
        for each in program
        if (found := re.search(r"(%\S+) = \(?(\w+)\[([\d,]+)\]", each.text))
    }
    totals = {"forward": 0, "backward": 0}
    for product in matching(program, r" dot\(|__cublas"):
        result, *operands = (types[name] for name in re.findall(r"%[\w.-]+", product.text)[:3])
        if all(dtype.startswith("f8") for dtype, _ in operands):
            summed = int(re.search(r'lhs_contracting_dim\w+(?:=\{|":\[")(\d)', product.text)[1])
            has_gradient = any(dtype == "f8e5m2" for dtype, _ in operands)
            totals["backward" if has_gradient else "forward"] += (
                product.runs * math.prod(result[1]) * operands[0][1][summed]
            )
    return totals


def test_h100s_multiply_by_all_the_llamas_projections_in_float8_and_exchange_no_activation():
    result, program = compiled("h100-4", *FLOAT8, "model.layers=2", "model.remat=none")
    one_pass = LENGTH * 2 * 13 * WIDTH**2
    assert multiplications(program) == {"forward": one_pass, "backward": 2 * one_pass}
    assert result.collectives["reduce-scatter"].bytes == pytest.approx(2 * result.parameters * 3 / 4, rel=0.02)
    assert not matching(program, rf"\b{LENGTH},{WIDTH}\b.* all-\w+-done\(")


def test_cublas_takes_all_of_a_plain_models_products_in_float8():
    def loss_fn(layers, x, key):
        for layer in layers:
            x = x + jax.nn.gelu(x @ layer["up"]) @ layer["down"]
        return jnp.mean(x**2)

    def build():
        return [{"up": jnp.zeros((WIDTH, 2048)), "down": jnp.zeros((2048, WIDTH))} for _ in range(2)]

    config = [*FLOAT8, "optimizer.name=sgd", "compiler.options.xla_gpu_enable_triton_gemm=false"]
    result = plan(build, loss_fn, config, batch=jax.ShapeDtypeStruct((2, LENGTH, WIDTH), jnp.float32), target="h100-2")
    program = list(instructions(result.hlo))
    assert set(re.findall(r'"(__cublas[^"]*)"', result.hlo)) == {"__cublas$lt$matmul$f8"}
    assert multiplications(program)["backward"] >= 7 * LENGTH * WIDTH * 2048  # the input needs no gradient
    assert result.collectives["reduce-scatter"].bytes == pytest.approx(2 * result.parameters / 2, rel=0.02)
    assert "float8: the products with */down, */up; 100.0% of the parameters" in str(result)
