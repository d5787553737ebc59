"""The config of a trainer's run."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from zerojax.config import Config, ConfigSource, load_config
from zerojax.config.loading import is_setting
from zerojax.errors import ConfigError

_DEFAULT_ROWS = 16
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the checkout's configs/ inside the package.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").exists() else _PACKAGE.parent / "configs"


def trainer_config(sources: Sequence[ConfigSource], *, has_task: bool = False) -> Config:
    """For the built-in task, settings without a file or a dict apply to the tiny config."""
    tiny = None
    if not has_task and all(isinstance(source, str) and is_setting(source) for source in sources):
        # Its model is the default one, and leaving that unsaid lets a pretrained model's take its place.
        tiny = load_config(_SHIPPED / "tiny.yaml").model_dump(exclude_unset=True, exclude={"model"})
    config = load_config(tiny, *map(_or_shipped, sources))
    if config.run.export and not config.checkpoint.every:
        raise ConfigError("run.export reads the last checkpoint, and checkpoint.every is 0; set it to 1 or more")
    if config.run.export_best and not (config.run.export and config.eval.every and config.checkpoint.keep_best):
        raise ConfigError("run.export_best needs a folder in run.export, eval.every above 0 and checkpoint.keep_best")
    rows = None if config.batch.size or config.batch.rows_per_device else {"batch": {"size": _DEFAULT_ROWS}}
    return load_config(config, rows, {"run": {"steps": config.run.steps}})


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
