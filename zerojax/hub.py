"""Finds a Hugging Face model's files, in a folder or on the hub. None of them is ever run as code."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zerojax.errors import ConfigError

CONFIGS = ("config.json", "generation_config.json")
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"),
)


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
