"""A layout: the settings that decide a step's speed and memory, and not its result."""

import math
from typing import NamedTuple, Self

from zerojax.config import Config
from zerojax.engine.spec import StepSpec
from zerojax.sharding.axes import CONTEXT, DATA, EXPERT, PIPELINE, REPLICA, TENSOR, axis_size


class Layout(NamedTuple):
    data: int
    replicas: int = 1
    stages: int = 1
    context: int = 1
    tensor: int = 1
    expert: int = 1  # among the devices of `data`
    virtual_stages: int = 1
    chunks: int = 1
    is_gpipe: bool = False
    microbatches: int = 1
    zero: int = 3
    remat: str = "none"
    offload_layers: bool = False
    offload_optimizer: bool = False
    offload_params: bool = False

    @classmethod
    def of(cls, spec: StepSpec) -> Self:
        mesh, schedule = spec.mesh, spec.schedule
        return cls(
            data=axis_size(mesh, DATA, EXPERT),
            replicas=axis_size(mesh, REPLICA),
            stages=axis_size(mesh, PIPELINE),
            context=axis_size(mesh, CONTEXT),
            tensor=axis_size(mesh, TENSOR),
            expert=axis_size(mesh, EXPERT),
            virtual_stages=schedule.virtual_stages if schedule else 1,
            chunks=schedule.chunks if schedule else 1,
            is_gpipe=bool(schedule and schedule.name == "gpipe"),
            microbatches=spec.batch.microbatches,
            zero=spec.zero.stage,
            remat=spec.remat,
            offload_layers=spec.layers.offload,
            offload_optimizer=spec.zero.offload_optimizer,
            offload_params=spec.zero.offload_params,
        )

    @property
    def units(self) -> int:
        return self.microbatches * self.chunks

    @property
    def is_scheduled(self) -> bool:
        return self.stages > 1 or self.chunks > 1

    @property
    def zero_group(self) -> int:
        return self.data * self.context

    @property
    def effective_remat(self) -> str:
        """Weights that come from the host are not kept."""
        return "dots" if self.remat == "none" and self.offload_params else self.remat

    def rows_on_a_device(self, rows: int) -> float:
        """A device's share of one unit of a global batch of `rows`."""
        return rows / (self.units * self.replicas * self.data * self.context * self.tensor)

    def longest_run(self, layers: int) -> int:
        return math.ceil(layers / (self.stages * self.virtual_stages))

    def settings(self, config: Config, rows: int) -> list[str]:
        """The `key=value`s that give `config` this layout and a global batch of `rows`."""
        is_interleaved = self.virtual_stages > 1
        always: dict[str, object] = {
            "mesh.tensor": self.tensor,
            "pipeline.stages": self.stages,
            "zero.stage": self.zero,
        }
        always |= {"batch.microbatches": self.microbatches, "layers.remat": "auto"}
        size = {"batch.size": rows, "batch.rows_per_device": None} if config.batch.rows_per_device else {}
        unless_alike = {
            "mesh.replicas": self.replicas,
            "mesh.shards": None,
            "mesh.context": self.context,
            "mesh.expert": self.expert,
            "pipeline.schedule": "interleaved" if is_interleaved else "1f1b",
            "pipeline.virtual_stages": self.virtual_stages if is_interleaved else None,
            "layers.offload": self.offload_layers,
            "zero.offload_optimizer": self.offload_optimizer,
            "zero.offload_params": self.offload_params,
        }

        def is_alike(key: str, value: object) -> bool:
            section, name = key.split(".")
            given = getattr(config, section)
            return value == getattr(given, name) == type(given).model_fields[name].default

        chosen = always | size | {key: x for key, x in unless_alike.items() if not is_alike(key, x)}
        return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in sorted(chosen.items())]
