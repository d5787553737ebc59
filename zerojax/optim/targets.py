"""Chooses the matrices that get LoRA's adapters, and the frozen ones that are quantised."""

import collections
import dataclasses
import fnmatch
import functools
from collections.abc import Collection, Mapping

from zerojax.config import Config
from zerojax.config.schema import LoraConfig, OptimizerConfig
from zerojax.errors import ConfigError, format_list, nearest
from zerojax.optim.groups import matching_rules, read_matrix
from zerojax.optim.roles import first_guess, from_trace
from zerojax.params.additions import Adapter, Seed, factor_paths
from zerojax.params.layer_paths import group_by_path
from zerojax.params.quantised import Quantised
from zerojax.params.spec import Matrix, ParamInfo, Role, Roles
from zerojax.sharding.axes import Dim

_THIN = 16  # an array with a side this short may be a table or a filter, and takes little room


@dataclasses.dataclass(frozen=True)
class Targets:
    """What is known of a model's own parameters before its loss has been read."""

    parameters: Mapping[str, ParamInfo]
    stacked: Collection[str]  # those that a `Pipeline` declares to have a first dim of layers
    seeds: Mapping[str, Seed]
    config: Config

    @functools.cached_property
    def lora(self) -> LoraConfig | None:
        """The config's settings, or else those that the model was built for."""
        given = self.config.model.lora
        settings = {seed.settings for seed in self.seeds.values()} | ({given} if given else set())
        if given and given.pretrained and not (self.seeds or self.config.model.pretrained):
            raise ConfigError(
                f"model.lora.pretrained {given.pretrained} needs model.pretrained; for a model of your own, remove "
                "it, and give the folder to engine.load"
            )
        if len(settings) > 1 or (given and given.pretrained and not self.seeds):
            raise ConfigError(
                "the model was not built for this config's model.lora; give the result of zerojax.models.resolve "
                "to both initialize and, inside a builder, load_pretrained or Llama"
            )
        return next(iter(settings), None)

    def adapters(self, traced: Roles | None = None, scanned: Collection[str] = ()) -> dict[str, Adapter]:
        """By a guess, or by the `traced` roles and the stacks that the loss loops over."""
        if not (lora := self.lora):
            return {}
        roles, in_layers = self._roles(traced), self._in_layers(scanned if traced is not None else None)
        taken = {path for path in roles if "/lora/" in f"/{path}" or factor_paths(path)[0] in self.parameters}
        free = [path for path in roles if path not in taken]
        usual = [path for path in free if path in self.seeds or not self.seeds]
        if lora.targets is None:
            usual = [path for path in usual if self.parameters[path].is_usual_target]
            chosen = [x for x in usual if x in in_layers] or [x for x in usual if roles[x].is_hidden] or usual
            if not chosen and not taken:
                raise ConfigError("model.lora finds no matrix that the loss multiplies by; remove it")
        else:
            chosen = [path for pattern in lora.targets for path in self._matching(pattern, free, usual, taken)]
        return {x: Adapter(matrix, lora.rank, lora.scale) for x in roles if x in chosen and (matrix := roles[x].matrix)}

    def could_choose(self, paths: Collection[str]) -> bool:
        """Whether some loss would lead `model.lora.targets` to the model's parameters at these `paths`."""
        patterns = self.lora.targets if self.lora else ()
        table = [[_matches(self.parameters[path], each) for each in patterns or ()] for path in paths]
        return patterns is None or (all(map(any, table)) and all(map(any, zip(*table, strict=True))))

    def quantised(self, frozen: Collection[str]) -> dict[str, Quantised]:
        """The form of each of the `frozen` parameters that `precision.frozen` quantises."""
        code, kept, forms = self.config.precision.frozen, self.config.precision.unquantised, {}
        if code != "nf4" and code != "int8":
            if kept:
                raise ConfigError(f"precision.unquantised needs precision.frozen nf4 or int8, not {code}; remove it")
            return {}
        in_layers = self._in_layers(None)
        for pattern in kept:
            self._matching(pattern, self.parameters, self.parameters, key="precision.unquantised")
        for path, (matrix, _) in self._roles(None).items():
            info = self.parameters[path]
            if matrix and path in frozen and path in in_layers and not any(_matches(info, each) for each in kept):
                is_thin = min(matrix.sizes(info.shape)) <= _THIN
                if not (is_thin and info.form == "unknown" and not path.endswith("kernel")):
                    forms[path] = Quantised.of(code, info.shape, *matrix)
        if not forms:
            raise ConfigError(
                f"precision.frozen {code} applies to the frozen matrices in the model's layers, and there are none "
                f"with sides above {_THIN}; set model.lora or freeze some with optimizer.rules, and set "
                "layers.path if no layers are found"
            )
        return forms

    def check_quantised(self, paths: Collection[str], traced: Roles, read: Collection[str]) -> None:
        """Raises if the loss has `read` one of them, but not as the matrix that its shape suggested."""
        guessed = (path for path in paths if self.parameters[path].form == "unknown")
        if others := [path for path in guessed if path in read and path not in traced]:
            raise ConfigError(
                f"precision.frozen has quantised {format_list(others)}, which the loss does not multiply by; add "
                "patterns for them to precision.unquantised"
            )

    def _matching(
        self,
        pattern: str,
        paths: Collection[str],
        usual: Collection[str],
        taken: Collection[str] = (),
        key: str = "model.lora.targets",
    ) -> list[str]:
        """A bare name means one of the `usual` paths."""
        among = paths if set("*/") & set(pattern) else usual
        found = [path for path in (*among, *taken) if _matches(self.parameters[path], pattern)]
        if not found:
            names = dict.fromkeys(x.removesuffix("/kernel").removesuffix("/weight").rpartition("/")[2] for x in usual)
            raise ConfigError(
                f"{key}: '{pattern}' matches no matrix; give a module's name ({format_list(names, 12)}), or a path "
                "with * for any part. The "
                f"nearest paths are {', '.join(nearest(pattern, paths or self.parameters, 4))}"
            )
        return [path for path in found if path not in taken]

    def _roles(self, traced: Roles | None) -> dict[str, Role]:
        """Those of the parameters that form a matrix. A rule's `matrix` has the last word."""
        if traced is None:
            roles = {path: role for path, role in first_guess(self.parameters).items() if self._may_be_a_matrix(path)}
            roles = {
                path: self._as_in_attention(path, x) for path, x in roles.items() if x.is_hidden or self._is_head(path)
            }
        else:
            roles = from_trace(self.parameters, traced)
        ruled = {path: _ruled(self.parameters[path], self.config.optimizer) for path in roles}
        return {path: role._replace(matrix=ruled[path] or role.matrix) for path, role in roles.items()}

    def _may_be_a_matrix(self, path: str) -> bool:
        info = self.parameters[path]
        is_stacked = path in self.stacked or path in self._guessed_stacks
        return Dim.VOCABULARY not in info.dims and len(info.shape) - is_stacked > 1 and min(info.shape[-2:]) > 0

    def _is_head(self, path: str) -> bool:
        return isinstance(self.parameters[path].form, Matrix) or "lm_head" in path

    def _as_in_attention(self, path: str, role: Role) -> Role:
        """Linen's attention has kernels [in, heads, width] beside an `out` of [heads, width, in]."""
        info, (attention, *names) = self.parameters[path], ["", *path.rsplit("/", 2)][-3:] if "/" in path else [""]
        query, out = (self.parameters.get(f"{attention}/{name}/kernel".lstrip("/")) for name in ("query", "out"))
        last = len(info.shape) - 1
        if info.form != "unknown" or not (query and out and last > 1 and query.shape[-2:] == out.shape[-3:-1]):
            return role
        cut = last if names[0] == "out" else last - 1
        return role._replace(matrix=Matrix(tuple(range(last - 2, cut)), tuple(range(cut, last + 1))))

    def _in_layers(self, scanned: Collection[str] | None) -> set[str]:
        return {*self._numbered, *self.stacked, *(self._guessed_stacks if scanned is None else scanned)}

    @functools.cached_property
    def _numbered(self) -> Collection[str]:
        shapes = {path: info.shape for path, info in self.parameters.items()}
        return {} if self.stacked else group_by_path(shapes, self.config.layers.path).layer_of

    @functools.cached_property
    def _guessed_stacks(self) -> set[str]:
        """The outermost parts whose arrays share a first dim that is more than their matrices have."""
        if self.stacked or self.config.layers.path is None:
            return set()
        parts = collections.defaultdict(list)
        for path, info in self.parameters.items():
            keys = path.split("/")
            for depth in range(len(keys) + 1) if path not in self._numbered else ():
                parts[tuple(keys[:depth])].append(info)
        found = set()
        for infos in parts.values():
            if len({info.shape[:1] for info in infos}) == 1 and any(map(_has_a_stack_dim, infos)):
                found |= {info.name for info in infos}
        # In a flat dict, the vectors of the layers lie beside the other parameters.
        depths = {self.parameters[path].shape[0] for path in found if "/" not in path}
        return found | {x for x, info in self.parameters.items() if "/" not in x and depths & set(info.shape[:1])}


def _has_a_stack_dim(info: ParamInfo) -> bool:
    matrix_dims = len(info.form.dims) if isinstance(info.form, Matrix) else 2
    return len(info.shape) > matrix_dims and info.shape[0] > 1 and info.form != "no matrix"


def _ruled(info: ParamInfo, config: OptimizerConfig) -> Matrix | None:
    return next((read_matrix(rule, info) for rule in reversed(matching_rules(info, config)) if rule.matrix), None)


def _matches(info: ParamInfo, pattern: str) -> bool:
    """Whether `pattern` matches the end of the parameter's path, or of its module's, in any letter case."""
    names = (name for path in info.paths for name in (path, path.rpartition("/")[0]))
    return any(fnmatch.fnmatchcase(f"/{name}".lower(), f"*/{pattern}".lower()) for name in names)
