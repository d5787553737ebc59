"""Finds each of a model's tensors in its files, by transformers' own renamings and conversions."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from transformers import conversion_mapping, core_model_loading

from zerojax.errors import ConfigError, format_list
from zerojax.pytorch.language import LanguageSource
from zerojax.pytorch.running import to_numpy, to_torch
from zerojax.sharding.transfer import Region, slices

Read = Callable[[Region], np.ndarray]


def find_tensors(source: LanguageSource, stored: Mapping[str, Any], name: str) -> dict[str, Read]:
    """A way to read regions of each of the source's tensors, from the `stored` ones of the model `name`.

    A tensor that is put together from several, as a layer's experts may be, is read whole.
    """
    model, state = source.module, source.module.state_dict()
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    converters = [x for x in transforms if isinstance(x, core_model_loading.WeightConverter)]
    renamings = [x for x in transforms if isinstance(x, core_model_loading.WeightRenaming)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Read] = {}
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=core_model_loading.dot_natural_key):
        target, pattern = core_model_loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        target, pattern = (key, None) if target not in state and key in state else (target, pattern)
        if pattern is not None and target in state:
            parts.setdefault(target, []).append((key, pattern))
        elif target in source.names and (target in source.tensors or source.names[target] not in found):
            _check_shape(name, target, stored[key].shape, state[target].shape)
            found[source.names[target]] = functools.partial(_read, stored[key])

    @functools.lru_cache(maxsize=1)
    def converted(first: str) -> dict[str, np.ndarray]:
        converter = copy.deepcopy(by_pattern[parts[first][0][1]])
        for key, pattern in parts[first]:
            converter.add_tensor(first, key, pattern, functools.partial(lambda x: to_torch(x.read(())), stored[key]))
        made = converter.convert(first, model=model, config=model.config)
        return {target: to_numpy(x[0] if isinstance(x, list) else x) for target, x in made.items()}

    def read_converted(first: str, target: str, region: Region) -> np.ndarray:
        _check_shape(name, target, converted(first)[target].shape, state[target].shape)
        return converted(first)[target][slices(region)]

    for first, ((_, pattern), *_) in parts.items():
        names = by_pattern[pattern].target_patterns
        for target in (first.replace(names[0], each) for each in names):
            found[target] = functools.partial(read_converted, first, target)
    if missing := [target for target in source.tensors if target not in found]:
        raise ConfigError(
            f"the weights of {name} do not fit its config.json: they lack {format_list(missing)}; fetch it again"
        )
    return found


def _read(tensor: Any, region: Region) -> np.ndarray:
    shape = [stop - start for start, stop in region]
    return np.zeros(shape, np.float32) if 0 in shape else tensor.read(slices(region))


def _check_shape(name: str, target: str, found: Any, wanted: Any) -> None:
    if tuple(found) != tuple(wanted):
        raise ConfigError(
            f"the weights of {name} do not fit its config.json: {target} is {tuple(found)}, and not {tuple(wanted)}; "
            "fetch it again"
        )
