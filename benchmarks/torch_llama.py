"""The built-in Llama in plain PyTorch, for the benchmarks whose peers need one."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.head_width, width, mlp = config.head_width, config.width, config.mlp_width
        inner, kv = config.heads * config.head_width, config.kv_heads * config.head_width
        sizes = {"query": (width, inner), "key": (width, kv), "value": (width, kv), "out": (inner, width)}
        for name, size in (sizes | {"gate": (width, mlp), "up": (width, mlp), "down": (mlp, width)}).items():
            setattr(self, name, nn.Linear(*size, bias=False))
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, config.norm_eps) for _ in range(2))

    def forward(self, x, cos, sin):
        def rotate(heads):
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)

        h = self.attention_norm(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    """`weights` are `engine.params`. Calling it gives the mean loss."""

    def __init__(self, config, weights):
        super().__init__()
        self.config = config = config.spelled_out()
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        state = {}
        for path, value in weights.items():
            *_, module, leaf = path.split("/")
            value = torch.tensor(np.swapaxes(value, -1, -2) if leaf == "kernel" else value)
            names = [f"layers.{n}.{module}" for n in range(config.layers)] if path.startswith("layers") else [module]
            state |= zip(
                (f"{name}.weight" for name in names), value if path.startswith("layers") else [value], strict=True
            )
        self.load_state_dict(state)

    def forward(self, tokens, targets):
        width, device = self.config.head_width, tokens.device
        frequencies = self.config.rope_theta ** -(torch.arange(0, width, 2, device=device) / width)
        angles = torch.arange(tokens.shape[1], device=device)[:, None] * frequencies
        x, rotation = self.embed(tokens), (angles.cos(), angles.sin())
        for layer in self.layers:
            x = layer(x, *rotation)
        return functional.cross_entropy(self.lm_head(self.norm(x)).float().flatten(0, 1), targets.flatten())
