import json

import numpy as np
import pyarrow as pa

from zerojax import load_config
from zerojax.data import Tokenizer, open_dataset


def dataset(path, *settings, vocab_size=400):
    config = load_config({"data": {"path": path, "sequence_length": 4}, "eval": {"every": 0}}, *settings)
    return open_dataset(config.data, config.eval, Tokenizer(config.data.tokenizer or "bytes"), vocab_size)


def tokens_of(*arguments, **options):
    parts = dataset(*arguments, **options).training.rows.corpus.parts
    return np.concatenate([part.read(0, len(part))[0] for part in parts]).tolist()


def everything(subset):
    return subset.read(np.arange(subset.size))


def json_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def table_of(records):
    """A column for each field of any record."""
    return pa.Table.from_struct_array(pa.array(records))
