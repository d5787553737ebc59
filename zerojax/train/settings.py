"""The config of a trainer's run."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from zerojax.config import Config, ConfigSource, load_config
from zerojax.config.differences import changed_keys
from zerojax.config.merge import is_setting
from zerojax.errors import ConfigError, format_list

_DEFAULT_ROWS = 16
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the checkout's configs/ inside the package.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").exists() else _PACKAGE.parent / "configs"
# Values that a run of zerojax 0.2 may have started with, though its command does not set them.
_OWN_OPTIMIZER_DEFAULTS = {"optimizer.clip_norm": 1.0}
_PRETRAINED_DEFAULTS = {"optimizer.lr": 3e-3, "optimizer.weight_decay": 0.01, "schedule.warmup_steps": 10}
_log = logging.getLogger("zerojax")


def trainer_config(sources: Sequence[ConfigSource], *, has_task: bool = False) -> Config:
    """For the built-in task, settings without a file or a dict apply to the tiny config."""
    tiny = None
    if not has_task and all(isinstance(source, str) and is_setting(source) for source in sources):
        # Its model is the default one, and leaving that unsaid lets a pretrained model's take its place. Its rate
        # suits random weights, and would ruin that model's.
        left_out = {"model", "optimizer", "schedule"} if load_config(*sources).model.pretrained else {"model"}
        tiny = load_config(_SHIPPED / "tiny.yaml").model_dump(exclude_unset=True, exclude=left_out)
    config = load_config(tiny, *map(_or_shipped, sources))
    if config.run.export and not config.checkpoint.every:
        raise ConfigError("run.export reads the last checkpoint, and checkpoint.every is 0; set it to 1 or more")
    if config.run.export_best and not (config.run.export and config.eval.every and config.checkpoint.keep_best):
        raise ConfigError("run.export_best needs a folder in run.export, eval.every above 0 and checkpoint.keep_best")
    rows = None if config.batch.size or config.batch.rows_per_device else {"batch": {"size": _DEFAULT_ROWS}}
    return load_config(config, rows, {"run": {"steps": config.run.steps}})


def as_started(config: Config, earlier: Mapping[str, Any] | None, *, has_own_optimizer: bool) -> Config:
    """`config` for resuming a run whose config was `earlier`, with the defaults under which that run began."""
    former = _OWN_OPTIMIZER_DEFAULTS if has_own_optimizer else _PRETRAINED_DEFAULTS if config.model.pretrained else {}
    kept = []
    for key, before, _ in changed_keys(earlier or {}, config.model_dump(mode="json")):
        section, _, name = key.partition(".")
        if key in former and before == former[key] and name not in getattr(config, section).model_fields_set:
            kept.append(f"{key}={before}")
    if not kept:
        return config
    _log.warning("the run keeps %s, with which it began; to change a value, set its key", format_list(kept))
    merged = load_config(config.model_dump(include={"optimizer", "schedule"}, exclude_unset=True), *kept)
    return config.model_copy(update={"optimizer": merged.optimizer, "schedule": merged.schedule})


def as_yaml(config: Config, *, has_task: bool = False) -> str:
    """Every key, as a file that loads into the same run."""
    is_derived = config.batch.rows_per_device and "microbatches" not in config.batch.model_fields_set
    keys = config.model_dump(mode="json", exclude={"batch": {"microbatches"}} if is_derived else None)
    if has_task:  # for which even a default under `eval` asks for something
        keys["eval"] = config.eval.model_dump(mode="json", exclude_unset=True)
    return yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)


def _or_shipped(source: ConfigSource) -> ConfigSource:
    """Away from a checkout, `configs/tiny.yaml`, `tiny.yaml` and `tiny` name the config that came with zerojax."""
    if isinstance(source, str) and not Path(source).is_file():
        names = {name: file for file in _SHIPPED.iterdir() for name in (file.stem, file.name, f"configs/{file.name}")}
        if re.fullmatch(r"[\w-]+", source) and source not in names:
            known = ", ".join(sorted(file.stem for file in _SHIPPED.iterdir()))
            raise ConfigError(
                f"config file {source} does not exist; give a file, a key=value setting, or one of {known}"
            )
        return names.get(source, source)
    return source
