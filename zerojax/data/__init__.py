"""Text, and the batches that the trainer draws from it."""

from zerojax.data.batches import batches
from zerojax.data.corpus import fingerprint, read_corpus

__all__ = ["batches", "fingerprint", "read_corpus"]
