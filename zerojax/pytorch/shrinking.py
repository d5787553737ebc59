"""Makes small copies of a config of transformers' that take the same paths through the model's code."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zerojax.errors import divisors

_VOCABULARY = 64
# The largest value that a setting keeps, by the end of its name.
_SHORTER = {"sliding_window": 5, "window_size": 5, "chunk_size": 8, "index_topk": 8}
_SHORTER |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], _VOCABULARY)
_NARROWER = dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "n_inner"], 24)
_NARROWER |= {"_per_layer_input": 64}
_WIDTHS = ("hidden_size", "n_embd", "d_model", "dim", "mamba_d_ssm")
_HEADS = ("heads", "n_head")  # the ends of names
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

_Keys = dict[str, Any]


def small_configs(settings: Any, module: torch.nn.Module) -> Iterator[_Keys]:
    """Several, since only a run shows whether the settings still fit each other.

    Args:
        module: the model that `settings` describe, which needs no weights.
    """
    # With four heads, groups of queries can still go to the wrong keys.
    narrow, narrowest = (functools.partial(_narrower, heads=heads) for heads in (4, 2))
    shallow = functools.partial(_shallower, module=module)
    for changes in ([narrow, shallow], [narrowest, shallow], [narrow], [narrowest], [shallow], []):
        yield _changed(copy.deepcopy(settings.to_dict()), [_shorter, *changes])


def _changed(keys: _Keys, changes: list[Callable[[_Keys], _Keys]]) -> _Keys:
    """Also the configs inside it, such as that of a multimodal model's text."""
    keys |= {name: _changed(x, changes) for name, x in keys.items() if name.endswith("_config") and isinstance(x, dict)}
    for change in changes:
        keys = keys | change(keys)
    return keys


def _at_most(keys: _Keys, limits: dict[str, int]) -> _Keys:
    def capped(value: Any, most: int) -> Any:
        if isinstance(value, list):
            return [capped(each, most) for each in value]
        return min(value, most) if type(value) is int else value

    return {name: capped(x, most) for name, x in keys.items() for end, most in limits.items() if name.endswith(end)}


def _shorter(keys: _Keys) -> _Keys:
    outside = [name for name, x in keys.items() if name.endswith("pad_token_id") and (x or 0) >= _VOCABULARY]
    return _at_most(keys, _SHORTER) | dict.fromkeys(outside, 0)


def _narrower(keys: _Keys, heads: int) -> _Keys:
    """The width and every number of heads shrink by one factor, so each head keeps its width and sums still agree."""
    sizes = {name: value for name, value in keys.items() if type(value) is int and value > 0}
    most_experts = 2 * sizes.get("num_experts_per_tok", 4) * sizes.get("n_group", 1)
    new = _at_most(keys, _NARROWER) | {name: min(sizes[name], most_experts) for name in _EXPERTS if name in sizes}
    counts = {name: value for name, value in sizes.items() if name.endswith(_HEADS)}
    shared = {name: counts.pop(name) for name in [*counts] if "key_value" in name or "kv_" in name}
    widths = {name: value for name, value in sizes.items() if name in _WIDTHS}
    if not widths:
        return new
    width = max(widths.values())
    widths |= {name: x for name, x in sizes.items() if x % width == 0 and name.endswith(("width", "size"))}
    widths = {name: value for name, value in widths.items() if new.get(name, value) == value}
    fewest = min(counts.values(), default=width // 16)
    factors = [x for x in divisors(math.gcd(*widths.values(), *counts.values())) if x > 1]
    factor = max([x for x in factors if fewest // x >= heads] or factors[: fewest > heads] or [1])
    new |= {name: value // factor for name, value in (widths | counts).items()}
    groups = 2 if all(value // factor % 2 == 0 for value in counts.values()) else 1
    for name, value in shared.items() if factor > 1 else ():
        new[name] = value // factor if value in counts.values() else min(value, groups)
    return new | (_at_most(keys, {"n_groups": groups, "ngroups": groups}) if factor > 1 else {})


def _shallower(keys: _Keys, module: torch.nn.Module) -> _Keys:
    """The first layer of each kind, and unless the config lists the kinds, those before it.

    Layers that share earlier ones' keys repeat each kind.
    """
    if not (depth := next((name for name in _DEPTHS if type(keys.get(name)) is int), None)):
        return {}
    count, sharing = keys[depth], keys.get("num_kv_shared_layers") or 0
    by_layer = {name: x for name, x in keys.items() if isinstance(x, list) and len(x) == count}
    by_layer = {name: x for name, x in by_layer.items() if x != [*range(count)] and not name.endswith("token_id")}
    lists = (each for each in module.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == count)
    parts = [[[type(part) for part in layer.modules()] for layer in layers] for layers in lists]
    kinds = [*zip(*by_layer.values(), *parts, strict=True)][: count - sharing] or [()]
    firsts = sorted({*range(min(count, 2)), *map(kinds.index, kinds)})
    is_listed = len({repr(kind[: len(by_layer)]) for kind in kinds}) == len({*map(kinds.index, kinds)})
    chosen = firsts if is_listed else [*range(firsts[-1] + 1)]
    types = keys.get("layer_types") or []
    shared = [types.index(kind) for kind in dict.fromkeys(types)] if sharing else []
    new: _Keys = {name: [each[layer] for layer in chosen + shared] for name, each in by_layer.items()}
    if own := {int(layer): each for layer, each in (keys.get("per_layer_config") or {}).items()}:
        new["per_layer_config"] = {place: own[layer] for place, layer in enumerate(chosen + shared) if layer in own}
    return new | {depth: len(chosen + shared)} | ({"num_kv_shared_layers": len(shared)} if shared else {})
