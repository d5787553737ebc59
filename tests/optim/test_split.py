"""The `split` rule, by which Muon takes parts of a matrix's outputs as separate matrices."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests import reference
from tests.common import assert_close, collectives, make, normal, with_gradients
from zerojax import ConfigError, make_optimizer


def by_parts(grad, widths, direction=reference.muon_direction):
    """The update of a matrix (in, out), or of each in a stack."""
    if grad.ndim > 2:
        return np.stack([by_parts(matrix, widths, direction) for matrix in grad])
    return np.concatenate([direction(part) for part in np.split(grad, np.cumsum(widths)[:-1], axis=1)], axis=1)


def compiled_update(grads, *rules, **muon):
    optimizer = make_optimizer(grads, {"optimizer": {"lr": 1, "clip_norm": 0, "rules": list(rules), "muon": muon}})
    update = jax.jit(lambda grads: optimizer.update(jax.tree.map(jax.lax.neg, grads), optimizer.init(grads))[0])
    return update.lower(grads).compile()


def placed(grad, *spec):
    mesh = Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("a", "b"))
    return jax.device_put(grad, NamedSharding(mesh, PartitionSpec(*spec)))


def test_each_part_has_the_aspect_scale_of_its_own_shape_and_the_last_rule_wins():
    def direction(part):
        return max(1, part.shape[1] / part.shape[0]) ** 0.5 * reference.orthogonalize(part)

    grads = normal(0, qkv=(8, 40), whole=(8, 20))
    rules = {"match": "*", "split": [3, 1, 1]}, {"match": "whole", "split": 1}
    expected = {"qkv": by_parts(grads["qkv"], [24, 8, 8], direction), "whole": direction(grads["whole"])}
    assert_close(compiled_update(grads, *rules, scale="aspect")(grads), expected, 1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("split", "widths", "spec"),
    [
        ([4, 1, 1], [24, 6, 6], (None, "a", "b")),  # shards end inside parts
        ([4, 1, 1], [24, 6, 6], ("a", "b")),
        (4, [9] * 4, (None, None, ("b", "a"))),
        ([2, 1] * 3, [8, 4] * 3, (None, "a", "b")),  # each device has whole parts of two widths
        (3, [12] * 3, ()),
        ([1, 2, 1], [9, 18, 9], (None, "b", "a")),
    ],
)
def test_any_sharding_gives_the_update_of_the_whole_parts(split, widths, spec):
    grad = normal(0, w=(2, 18, 36))["w"]
    grads = {"w": placed(grad, *spec)}
    update = compiled_update(grads, {"match": "w", "matrix": {"in": 1, "out": 2}, "split": split})
    assert_close(update(grads), {"w": by_parts(grad, widths)}, 1e-4)


def test_the_outputs_are_counted_in_the_order_of_the_matrix_rules_dims():
    grad = normal(0, w=(4, 10, 6))["w"]  # head size, inputs, heads
    grads = {"w": placed(grad, "a", None, "b")}
    update = compiled_update(grads, {"match": "w", "matrix": {"in": 1, "out": [2, 0]}, "split": [4, 1, 1]})
    expected = by_parts(grad.transpose(1, 2, 0).reshape(10, 24), [16, 4, 4]).reshape(10, 6, 4).transpose(2, 0, 1)
    assert_close(update(grads), {"w": expected}, 1e-4)


def test_heads_that_lie_whole_on_their_devices_are_not_exchanged():
    grad = normal(0, w=(16, 6, 4))["w"]
    grads = {"w": placed(grad, None, ("a", "b"))}
    update = compiled_update(grads, {"match": "w", "matrix": {"in": 0, "out": [1, 2]}, "split": 6})
    assert_close(update(grads), {"w": by_parts(grad.reshape(16, 24), [4] * 6).reshape(grad.shape)}, 1e-4)
    assert not collectives(update.as_text())


class Attention(nnx.Module):
    def __init__(self, fused):
        """Four query heads, one key head and one value head, of size 3."""
        rngs = nnx.Rngs(0)
        kernel = normal(0, w=(10, 18))["w"] / 3
        self.out = nnx.Linear(12, 10, use_bias=False, rngs=rngs)
        self.qkv = nnx.List()
        for part in [kernel] if fused else np.split(kernel, [12, 15], axis=1):
            self.qkv.append(nnx.Linear(*part.shape, use_bias=False, rngs=rngs))
            self.qkv[-1].kernel[...] = part

    def __call__(self, x):
        heads = jax.numpy.concatenate([layer(x) for layer in self.qkv], -1).reshape(*x.shape[:2], 6, 3)
        return self.out(jax.nn.dot_product_attention(*jax.numpy.split(heads, [4, 5], 2)).reshape(*x.shape[:2], 12))


@pytest.mark.sampled
@pytest.mark.parametrize("layout", [["zero.stage=3"], ["zero.stage=1", "mesh.tensor=2"]])
def test_a_fused_projection_trains_like_three_separate_ones(layout):
    def loss_fn(model, x, key):
        return ((model(x) - x) ** 2).mean()

    rules = [{"match": "qkv/*", "split": [4, 1, 1]}] + [{"match": "qkv/*", "tensor": 1}] * (len(layout) > 1)
    fused = make(Attention(True), loss_fn, {"optimizer": {"lr": 0.05, "rules": rules}}, *layout, devices=4)
    apart = make(Attention(False), loss_fn, "optimizer.lr=0.05")
    for batch in normal(1, x=(2, 8, 5, 10))["x"]:
        fused.step(batch)
        apart.step(batch)
    expected = np.concatenate([apart.params[f"qkv/{index}/kernel"] for index in range(3)], axis=1)
    np.testing.assert_allclose(fused.params["qkv/0/kernel"], expected, atol=1e-5)


def test_a_frozen_matrix_may_keep_its_rule():
    grads = normal(0, w=(4, 6), b=6)
    rules = [{"match": "w", "split": 3}, {"match": "w", "lr_scale": 0}]
    assert make(grads, with_gradients(grads), {"optimizer": {"rules": rules}}).update_specs["w"].group == "frozen"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "w", "split": [2, 1, 1]}, r"rules\[0\].split has 4 shares, which do not divide the 6 outputs of w"),
        ({"match": "w", "split": 10**12}, "do not divide the 6 outputs"),
        ({"match": "b", "split": 2}, r"split applies to no matrix that Muon trains.* b \(adamw\)"),
        ({"match": "w", "split": 0}, r"rules\[0\].split"),
        ({"match": "w", "split": []}, r"rules\[0\].split"),
        ({"match": "w", "split": [1, 0.5]}, r"rules\[0\].split"),
        ({"match": "w", "split": 2, "layers": ":1"}, "put the rest in another rule"),
    ],
)
def test_a_split_that_cannot_apply_is_refused(rule, message):
    with pytest.raises(ConfigError, match=message):
        make_optimizer(normal(0, w=(4, 6), b=6), {"optimizer": {"rules": [rule]}})
