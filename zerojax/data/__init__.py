"""Reads and tokenises text, and makes the trainer's batches from it. docs/data.md describes the formats."""

from zerojax.data.dataset import Dataset, open_dataset
from zerojax.data.tokenizer import Tokenizer

__all__ = ["Dataset", "Tokenizer", "open_dataset"]
