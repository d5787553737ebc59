"""Finds a Hugging Face model's files, in a folder or on the hub. None of them is ever run as code."""

import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from zerojax.errors import ConfigError

# Patterns for the files that a model has beside its weights.
CONFIGS = ("config.json", "generation_config.json")
ADAPTERS = ("adapter_config.json", "adapter_model.safetensors")  # peft's
TEMPLATES = "additional_chat_templates"
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "tekken.json"),
    *("chat_template.jinja", f"{TEMPLATES}/*.jinja", "chat_template.json"),
)
PROCESSOR = ("preprocessor_config.json", "processor_config.json")


def fetch(name: str, files: Sequence[str]) -> Path:
    """The folder `name`, or else one that holds those of `files` that the hub's model `name` has."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") != 1:
        raise ConfigError(f"{name} is not a folder; give a model's folder, or its name on the hub, as in owner/model")
    import huggingface_hub
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """Shows nothing for files that are already here."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1, "leave": False})

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files), tqdm_class=Bar))
    except Exception as error:  # the hub's own errors, its HTTP library's and the disk's share no base class
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub; check the name and the "
            f"network, and for a gated model set HF_TOKEN ({cause})"
        ) from None


def copy_files(source: Path, patterns: Iterable[str], out: Path) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        (copy := out / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def move_files(draft: Path, out: Path, earlier: Iterable[str] = ()) -> None:
    """Moves a model's files into `out`, in place of its configs, its tokenizer and the files that match `earlier`.

    A config comes last, and is the first to go if `earlier` starts with it.
    """
    new = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
    replaced = [file for pattern in earlier for file in out.glob(pattern)]
    others = (file for pattern in (*CONFIGS, *TOKENIZER, *PROCESSOR) for file in out.glob(pattern))
    for file in [*replaced, *(file for file in others if file.relative_to(out) not in new)]:
        file.unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: str(name) in (CONFIGS[0], ADAPTERS[0])):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(out / name)


def read_config(name: str) -> dict[str, Any]:
    return read_json(fetch(name, CONFIGS) / "config.json")


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"{path} is missing; give a folder that transformers' save_pretrained wrote") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {error}; fetch it again") from None
    if not isinstance(contents, dict):
        raise ConfigError(f"{path} should hold a JSON object; fetch it again")
    return contents
