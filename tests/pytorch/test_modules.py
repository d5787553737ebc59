"""PyTorch modules as users write them, against PyTorch's own loop."""

import copy
import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import SGD, assert_close, make, normal
from zerojax import ConfigError
from zerojax.models import from_torch, save_pretrained

pytestmark = pytest.mark.hub


def modules():
    import torch
    from torch import nn

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 9, bias=False)
            self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2))
            self.head.weight = self.table.weight
            self.blocks[0].linear1.requires_grad_(False)

        def forward(self, ids):
            x, mask = self.table(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
            for block in self.blocks:
                x = block(x, mask, is_causal=True)
            return self.head(x)

    class InPlace(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)
            self.register_buffer("mean", torch.zeros(6))
            self.register_buffer("steps", torch.zeros(6), persistent=False)

        def forward(self, x):
            y = self.a(x)
            y.view(-1, 2, 3)[:, 0] *= 2
            with torch.no_grad():
                target = self.b(x)[:, :3].repeat(1, 2)
                self.mean.mul_(0.5).add_(y.mean(0))
            self.steps.data.add_(1)
            return y * target + (y.round() - y).detach() + self.b(y.data) + self.mean + self.steps

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.norm = nn.LSTM(6, 5, batch_first=True), nn.GroupNorm(1, 3)

        def forward(self, x):
            return self.norm(self.lstm(x)[0])

    class Assigning(nn.Module):
        """It assigns to a buffer, caches a mask, and shows a result in an attribute."""

        def __init__(self):
            super().__init__()
            self.inner, self.length = nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True), 0
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            if self.length != x.shape[1]:
                self.length, self.mask = x.shape[1], nn.Transformer.generate_square_subsequent_mask(x.shape[1])
            self.shown, before = self.inner(x, x, tgt_mask=self.mask), self.mean
            self.mean = 0.5 * self.mean + self.shown.detach().mean((0, 1))
            return self.shown + before + 2 * self.mean

    convolutional = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, padding=1, groups=2),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.GELU(),
        nn.Linear(8, 3),
    )
    return {
        "convolutional": (convolutional, normal(0, x=(8, 3, 4, 4))["x"]),
        "tied": (Tied(), np.random.default_rng(0).integers(9, size=(8, 5))),
        "in place": (InPlace(), normal(0, x=(8, 6))["x"]),
        "assigning": (Assigning(), normal(0, x=(8, 3, 4))["x"]),
        "recurrent": (Recurrent(), normal(0, x=(8, 3, 6))["x"]),
    }


def loss_fn(model, x, key):
    return jnp.sin(model(x)).mean()


@pytest.mark.parametrize(
    ("name", "devices", "config"),
    [
        ("convolutional", 2, []),
        ("tied", 8, ["pipeline.stages=2", "batch.microbatches=2", "mesh.tensor=2"]),
        ("in place", 2, []),
        ("assigning", 2, []),
        ("recurrent", 1, []),
    ],
)
def test_two_steps_and_an_evaluation_are_those_of_pytorch(name, devices, config):
    import torch

    torch.manual_seed(0)
    module, x = modules()[name]
    first = copy.deepcopy(module)
    engine = make(from_torch(module), loss_fn, SGD, *config, devices=devices)
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := module(torch.tensor(x)).sin().mean()).backward()
        optimizer.step()
        assert_close({"loss": engine.step(x)["loss"]}, {"loss": loss.item()})
    assert_close(engine.model.state_dict(), module.state_dict(), 2e-5)
    first.load_state_dict(engine.model.state_dict())
    assert_close({"loss": engine.evaluate(x)["loss"]}, {"loss": module.eval()(torch.tensor(x)).sin().mean().item()})


def test_muon_and_lora_read_matrices_the_right_way_round():
    module, x = modules()["tied"]
    engine = make(from_torch(module), loss_fn)
    engine.summary(x)
    assert engine.update_specs["blocks/1/linear1/weight"].matrix == ((1,), (0,))
    assert [engine.update_specs[f"{name}/weight"].group for name in ("table", "blocks/0/linear1")] == [
        "adamw",
        "frozen",
    ]
    engine = make(from_torch(module), loss_fn, "model.lora={rank: 2, targets: blocks/1/*}", "precision.frozen=nf4")
    assert "forms the merged" not in engine.summary(x)
    assert engine.params["blocks/1/linear1/weight/lora/a"].shape == (8, 2)


def test_dropout_differs_between_steps_and_is_off_in_evaluation():
    import torch

    def zeros(model, x, key):
        return jnp.mean(y := model(x)), {"zeros": jnp.mean(y == 0)}

    engine = make(from_torch(torch.nn.Sequential(torch.nn.Linear(4, 500), torch.nn.Dropout(0.25))), zeros)
    shares = [float(call(np.ones((8, 4)))["zeros"]) for call in (engine.step, engine.step, engine.evaluate)]
    assert shares == pytest.approx([0.25, 0.25, 0], abs=0.03)
    assert shares[0] != shares[1]


def test_what_cannot_be_translated_is_named_with_its_module(monkeypatch):
    import torch

    class Reverse(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda _, grad: -grad)

    class Odd(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function, self.calls, self.last = function, 0, torch.zeros(())
            self.register_buffer("cache", torch.zeros(1))

        def forward(self, x):
            return self.function(self, x) if inspect.isfunction(self.function) else self.function(x)

    def counting(self, x):
        self.calls += 1
        return x * min(1, self.calls / 10)

    def remembering(self, x):
        x, self.last = x + self.last, x.detach()
        return x

    def growing(self, x):
        self.cache = x.detach()
        return x

    def hooking(_, x):
        if x.requires_grad:
            x.register_hook(torch.neg)
        return x

    monkeypatch.setattr("zerojax.pytorch.guards._MOST_OPERATIONS", 50)
    for function, message in (
        (lambda _, x: x if x.sum() > 0 else -x, r"1 \(Odd\) at .*test_modules.py.*cannot branch"),
        (lambda _, x: x[x > 0], r"aten.index.Tensor in 1 \(Odd\): the size of its result depends on values"),
        (Reverse.apply, r"1 \(Odd\).*Reverse is an autograd.Function"),
        (counting, "changes its attribute 1.calls in each call"),
        (remembering, "reads what its last call left in 1.last"),
        (growing, "gives 1.cache another shape"),
        (hooking, r"1 \(Odd\).*calls register_hook"),
        (lambda _, x: sum([x] * 60), "more than 50 operations"),
        (torch.special.airy_ai, r"aten.special_airy_ai.default in 1 \(Odd\)"),
    ):
        with pytest.raises(ConfigError, match=message):
            jax.jit(lambda x: from_torch(torch.nn.Sequential(torch.nn.Linear(2, 2), Odd(function)))(x))(np.ones((2, 2)))  # noqa: B023


def test_the_usual_first_mistakes_name_the_way_out():
    import torch

    module, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), np.ones((8, 2), np.float32)
    for model in (module, lambda: module):
        with pytest.raises(ConfigError, match=r"pass zerojax.models.from_torch\(module\)"):
            make(model, loss_fn)
    with pytest.raises(ConfigError, match="translates only the module's forward"):
        make(from_torch(module), lambda model, x, key: getattr(model, "0")(x).sum()).step(x)
    with pytest.raises(ConfigError, match="set requires_grad"):
        make(from_torch(copy.deepcopy(module).requires_grad_(False)), loss_fn)
    module[0].register_full_backward_hook(lambda *_: None)
    with pytest.raises(ConfigError, match="0 has a backward hook"):
        from_torch(module)


def test_a_result_may_be_a_dataclass_and_adapters_go_to_a_file_and_back(tmp_path):
    import torch

    @dataclasses.dataclass(frozen=True)
    class Result:
        logits: torch.Tensor

    class Classifier(torch.nn.Linear):
        config = "as transformers' models have one"

        def forward(self, x):
            return Result(super().forward(x))

    module, x = Classifier(3, 4), normal(0, x=(8, 3))["x"]
    tuned, other = (
        make(from_torch(module), lambda model, x, key: model(x).logits.var(), SGD, "model.lora.rank=2") for _ in "ab"
    )
    assert float(tuned.step(x)["loss"]) == pytest.approx(module(torch.tensor(x)).logits.var(correction=0).item())
    with pytest.raises(ConfigError, match="state_dict"):
        save_pretrained(tuned, tmp_path)
    save_pretrained(tuned, tmp_path, adapters=True)
    other.load(tmp_path)
    assert_close(other.model.state_dict(), tuned.model.state_dict())
