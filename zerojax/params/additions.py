"""The parameters that an engine keeps beside a model's own: LoRA's adapters, and a reference model's weights."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config import Config, load_config
from zerojax.config.schema import LoraConfig, Rule
from zerojax.params.spec import REFERENCE_SUFFIX, Matrix, ParamInfo
from zerojax.sharding.experts import expert_dims

SEED = "adapter_seed"


class AdapterSeed(nnx.Variable):
    """Under the name `SEED`, it asks for an adapter on its module's matrix, and holds the key that draws A.

    An engine takes it out of the model. Its metadata are the fields of a `Seed`.
    """


class Seed(NamedTuple):
    """What an `AdapterSeed` says, but for its key."""

    settings: LoraConfig
    factors: tuple[Any, Any] | None  # A and B, if they are given
    leaf: str = "kernel"  # the matrix's name in the module


def without_seeds(model: Any) -> tuple[Any, dict[str, Seed], dict[str, jax.Array]]:
    """The model, and by the paths of their kernels, its seeds and the bits of their keys."""
    if not (isinstance(model, nnx.Module) and nnx.state(model, AdapterSeed)):
        return model, {}, {}
    model = nnx.clone(model)
    found = {"/".join(map(str, [*keys[:-1], x.leaf])): x for keys, x in nnx.to_flat_state(nnx.pop(model, AdapterSeed))}
    seeds = {path: Seed(variable.settings, variable.factors, variable.leaf) for path, variable in found.items()}
    return model, seeds, {path: variable[...] for path, variable in found.items()}


def with_seeds(model: Any, seeds: Mapping[str, Seed], keys: Mapping[str, Any]) -> Any:
    """Puts them into `model`, in place of any that it has."""
    modules = {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model)} if seeds else {}
    for path, seed in seeds.items():
        setattr(modules[path.rpartition("/")[0]], SEED, AdapterSeed(keys[path], **seed._asdict()))
    return model


def seed_for(key: jax.Array, settings: LoraConfig) -> AdapterSeed:
    """For the module whose own weights `key` draws. Its adapter does not change those."""
    return AdapterSeed(jax.random.key_data(jax.random.fold_in(key, 2)), **Seed(settings, None)._asdict())


def first_factor(key: jax.Array, shape: tuple[int, ...], stack_dims: int) -> jax.Array:
    """A, whose first dims are a stack, as LeCun's normal initialiser draws it. `key` may have the first of those."""
    if key.ndim or stack_dims:
        draw = functools.partial(first_factor, shape=shape[1:], stack_dims=stack_dims - 1)
        return jax.vmap(draw)(key if key.ndim else jax.random.split(key, shape[0]))
    flat = (math.prod(shape[:-1]), shape[-1])
    return jax.nn.initializers.lecun_normal()(jax.random.fold_in(key, 0), flat, jnp.float32).reshape(shape)


def factor_paths(path: str) -> tuple[str, str]:
    """Those of A and B."""
    module, _, leaf = path.rpartition("/")
    start, end = (module, "/kernel") if module and leaf == "kernel" else (path, "")
    return f"{start}/lora/a{end}", f"{start}/lora/b{end}"


def reference_path(path: str) -> str:
    return path + REFERENCE_SUFFIX


def with_lora_rule(config: Config) -> Config:
    """With the rule that leaves only the adapters, `model.lora.also_train` and a routing bias to be trained."""
    if not (lora := config.model.lora):
        return config
    trained = ["*/lora/*", *lora.also_train, *(["*/routing_bias"] if config.model.routing_bias else [])]
    rule, rules = Rule.model_validate({"match": "*", "except": trained, "lr_scale": 0}), config.optimizer.rules
    return config if rule in rules else load_config(config, {"optimizer": {"rules": [*rules, rule]}})


class Adapter(NamedTuple):
    """It adds `scale` · A · B to a `matrix`. A is [*stack, *inputs, rank], and B [*stack, rank, *outputs]."""

    matrix: Matrix
    rank: int
    scale: float

    def factor_dims(self, ndim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """For each dim of A and of B, that of the weight, or `ndim` for the rank."""
        stack = [dim for dim in range(ndim) if dim not in self.matrix.dims]
        return (*stack, *self.matrix.in_dims, ndim), (*stack, ndim, *self.matrix.out_dims)

    def factor_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [tuple((*shape, self.rank)[dim] for dim in dims) for dims in self.factor_dims(len(shape))]

    def for_one_of(self, stack_dims: int) -> "Adapter":
        """That of one index of so many first dims."""
        return self._replace(matrix=Matrix(*(tuple(dim - stack_dims for dim in side) for side in self.matrix)))

    def change(self, a: Any, b: Any) -> Any:
        """What the adapter adds to its weight, from NumPy's or JAX's arrays."""
        ndim = a.ndim - 1 + len(self.matrix.out_dims)
        of_a, of_b = map(list, self.factor_dims(ndim))
        options = {"precision": "highest"} if isinstance(a, jax.Array) else {"optimize": True}
        return self.scale * a.__array_namespace__().einsum(a, of_a, b, of_b, [*range(ndim)], **options)


@dataclasses.dataclass(frozen=True)
class Additions:
    """Both tables are by the paths of the model's own parameters."""

    adapters: Mapping[str, Adapter] = dataclasses.field(default_factory=dict)
    references: Collection[str] = ()  # the trained parameters whose first values the loss reads
    dropout: float = 0.0  # of the adapters' inputs
    is_guess: bool = dataclasses.field(default=False, compare=False)  # until the loss shows the matrices

    @property
    def origins(self) -> dict[str, str]:
        """For each added parameter, the model's own that it belongs to."""
        added = {name: path for path in self.adapters for name in factor_paths(path)}
        return added | {reference_path(path): path for path in self.references}

    def parameters(self, own: Mapping[str, ParamInfo]) -> dict[str, ParamInfo]:
        """The records of the model's `own` parameters and of the added ones, each after the one that it belongs to."""
        found = {}
        for path, info in own.items():
            found[path] = info
            if path in self.references:
                found[reference_path(path)] = dataclasses.replace(
                    info, paths=(reference_path(path),), is_reference=True
                )
            if path in self.adapters:
                found |= {factor.name: factor for factor in _factors(info, self.adapters[path])}
        return found

    def merged(self, params: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The model's own parameters, in float32 where they have their adapters added."""
        origins = self.origins
        own = {path: weight for path, weight in params.items() if path not in origins}
        return own | {
            path: own[path].astype(jnp.float32) + adapter.change(*(params[name] for name in factor_paths(path)))
            for path, adapter in self.adapters.items()
        }

    def first_factors(self, path: str, shape: tuple[int, ...], seed: int, bits: Any) -> dict[str, jax.Array]:
        """Under `jit`: A and B for the weight at `path`. Without a key's `bits`, the `seed` and the path give one."""
        adapter = self.adapters[path]
        by_path = jax.random.fold_in(jax.random.key(jnp.uint32(seed)), jnp.uint32(zlib.crc32(path.encode())))
        key = by_path if bits is None else jax.random.wrap_key_data(jnp.asarray(bits))
        of_a, of_b = adapter.factor_shapes(shape)
        factors = first_factor(key, of_a, len(shape) - len(adapter.matrix.dims)), jnp.zeros(of_b, jnp.float32)
        return dict(zip(factor_paths(path), factors, strict=True))


def _factors(weight: ParamInfo, adapter: Adapter) -> list[ParamInfo]:
    stack, of_experts = len(weight.shape) - len(adapter.matrix.dims), weight.split_by == "experts"
    factors = []
    for side, shape in enumerate(adapter.factor_shapes(weight.shape)):
        paths, cut = tuple(factor_paths(path)[side] for path in weight.paths), stack + 1 if side else len(shape) - 1
        form = Matrix(tuple(range(stack, cut)), tuple(range(cut, len(shape))))
        dims = (of_experts and expert_dims(paths[0], len(shape))) or (None,) * len(shape)
        factors.append(ParamInfo(paths, shape, dims, form, split_by="experts" if of_experts else None))
    return factors
