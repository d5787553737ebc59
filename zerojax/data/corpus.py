"""The training text, with each byte a token."""

import zlib
from pathlib import Path

import numpy as np

from zerojax.config.schema import DataConfig
from zerojax.errors import ConfigError


def read_corpus(config: DataConfig, vocab_size: int) -> np.ndarray:
    """The tokens of the file `data.path`, or by default of the documentation that comes with Python."""
    tokens = _python_documentation() if config.path is None else _file(Path(config.path).expanduser())
    name = "Python's documentation" if config.path is None else f"data.path {config.path}"
    if len(tokens) <= config.sequence_length:
        raise ConfigError(
            f"{name} has {len(tokens)} bytes, too few for one row of data.sequence_length "
            f"{config.sequence_length} and its last target; use more text or a shorter sequence"
        )
    if vocab_size < 256 and (largest := int(tokens.max())) >= vocab_size:
        raise ConfigError(f"{name} has the byte {largest}, beyond model.vocab_size {vocab_size}; set it to 256")
    return tokens


def fingerprint(tokens: np.ndarray) -> str:
    """Tells texts apart without reading all of a large one: its length, and a checksum of both ends."""
    return f"{len(tokens)}:{zlib.crc32(tokens[: 2**20].tobytes() + tokens[-(2**20) :].tobytes()):08x}"


def _python_documentation() -> np.ndarray:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError(
            "this Python came without pydoc_data, the default text; set data.path to a text file"
        ) from None
    return np.frombuffer("\n".join(topics[name] for name in sorted(topics)).encode(), np.uint8)


def _file(path: Path) -> np.ndarray:
    try:
        return np.memmap(path, np.uint8, "r") if path.stat().st_size else np.zeros(0, np.uint8)
    except OSError as error:
        raise ConfigError(f"cannot read data.path {path}: {error.strerror}; give the path of a text file") from None
