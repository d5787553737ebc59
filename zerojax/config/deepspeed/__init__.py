"""Translates DeepSpeed's config format into zerojax's own, or native, keys. docs/config.md lists the keys."""

from zerojax.config.deepspeed.document import UNSET, Layer
from zerojax.config.deepspeed.translation import translate

__all__ = ["UNSET", "Layer", "translate"]
