"""Translates DeepSpeed's config format into zerojax's own, or native, keys. docs/config.md lists the keys."""

from zerojax.config.deepspeed.document import UNSET
from zerojax.config.deepspeed.leftovers import refuse_removed_keys
from zerojax.config.deepspeed.translation import translate

__all__ = ["UNSET", "refuse_removed_keys", "translate"]
