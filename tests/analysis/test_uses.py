import jax.numpy as jnp
import numpy as np

from tests.common import make, normal


def test_the_summary_shows_a_large_array_that_the_loss_closes_over():
    teacher = jnp.ones((8, 2**16))
    engine = make(normal(0, w=(8, 8)), lambda model, x, key: (x @ model["w"] @ teacher).mean())
    engine.lower(np.ones((2, 8), np.float32))
    assert "closes over 2.0 MiB of arrays (float32[8, 65536])" in engine.summary()
    assert "lr_scale: 0" in engine.summary()
