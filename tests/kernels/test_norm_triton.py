import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import ROOT, finish, start_python

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_the_kernel_lowers_for_cuda(p, dtype):
    from zerojax.kernels import norm_triton

    traced = norm_triton.total.trace(jax.ShapeDtypeStruct((3001, 4099), dtype), p, compute_capability=90)
    assert "triton_kernel_call" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_kernel_gives_float64s_value_in_tritons_interpreter():
    status, output = finish(start_python("-m", "tests.kernels.interpret_triton", cwd=ROOT))
    assert status == 0, output
    ours, exact = np.array(json.loads(output.splitlines()[-1])).T
    assert len(ours) == 36
    np.testing.assert_allclose(ours, exact, rtol=2e-6, equal_nan=True)
