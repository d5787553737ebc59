"""The typed, immutable config, and how it is read and merged."""

from zerojax.config.merge import ConfigSource, load_config
from zerojax.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
