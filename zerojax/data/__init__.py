"""Text, its tokens, and the batches that the trainer draws from them. docs/data.md has the formats."""

from zerojax.data.dataset import Dataset, open_dataset
from zerojax.data.tokenizer import Tokenizer

__all__ = ["Dataset", "Tokenizer", "open_dataset"]
