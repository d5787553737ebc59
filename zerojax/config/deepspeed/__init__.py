"""DeepSpeed's config format, translated into the native one. docs/deepspeed.md has the table of keys."""

from zerojax.config.deepspeed.document import UNSET, Layer
from zerojax.config.deepspeed.translation import translate

__all__ = ["UNSET", "Layer", "translate"]
