"""Single operations, at the points where PyTorch's value or gradient is a matter of convention."""

import jax
import numpy as np
import pytest

from tests.common import normal
from zerojax.models import from_torch

pytestmark = pytest.mark.hub


def around(function):
    import torch

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return from_torch(Module())


def functions():
    import torch
    from torch.nn import functional as F

    return {
        "abs": torch.abs,
        "clamp": lambda x: x.clamp(0, 1),
        "clamp by a tensor": lambda x: x.clamp(min=x[:, :1] * 0),
        "relu6": F.relu6,
        "leaky relu": F.leaky_relu,
        "norms": lambda x: sum(x.norm(order, -1) for order in (1, 2, 3)),
        "normalize": lambda x: F.normalize(x, eps=0.1),
        "deviation": lambda x: x.std(-1),
        "distances": lambda x: torch.cdist(x, x),
        "distances by a product": lambda x: torch.cdist(x.repeat(7, 1), x + 1),
        "saturated": lambda x: F.binary_cross_entropy((200 * x).sigmoid(), (x.flip(0) > 0).float()),
        "adaptive pool": lambda x: F.adaptive_max_pool2d(x[None], (3, 4)),
        "a smaller index": lambda x: x.gather(1, torch.tensor([[2, 0], [1, 1]])),
        "transposed groups": lambda x: F.conv_transpose1d(x[None], x.view(4, 3, 2), x[1], 3, 1, 2, groups=2),
        "a dilated convolution": lambda x: F.conv2d(x.view(1, 2, 3, 4), x.view(3, 2, 2, 2), None, (2, 1), 1, (1, 2)),
        "an inverse": lambda x: torch.linalg.inv(x[:, :4] + 3 * torch.eye(4)),
        "sorted rows": lambda x: x * torch.searchsorted(x.detach().sort().values, x.detach(), right=True),
        "a distribution": lambda x: torch.distributions.Normal(x, 2.0).log_prob(x.flip(0)),
    }


def test_values_and_gradients_are_those_of_pytorch_at_zeros_and_bounds():
    import torch

    x = normal(0, x=(4, 6))["x"]
    x[0], x[1, :3] = 0, (0, 1, 6)
    for name, function in functions().items():
        theirs = function(tensor := torch.tensor(x, requires_grad=True))
        theirs.backward(torch.tensor(weights := np.asarray(normal(1, x=tuple(theirs.shape))["x"])))
        ours, pull_back = jax.vjp(jax.jit(around(function).forward), x)
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(pull_back(weights)[0], tensor.grad, rtol=1e-4, atol=1e-5, err_msg=name)


def test_an_index_for_which_pytorch_raises_gives_nan():
    from torch.nn import functional as F

    x, ids = np.ones((4, 3), np.float32), np.array([2, 4, -1, -100])
    losses = around(lambda x, ids: F.cross_entropy(x, ids, reduction="none"))(x, ids)
    np.testing.assert_allclose(losses, [np.log(3), np.nan, np.nan, 0], rtol=1e-6)
    np.testing.assert_array_equal(around(lambda x, ids: F.embedding(ids, x))(x, ids[:3])[:, 0], [1, np.nan, np.nan])
    np.testing.assert_array_equal(around(lambda x, ids: x[ids])(x, ids[:3])[:, 0], [1, np.nan, 1])
