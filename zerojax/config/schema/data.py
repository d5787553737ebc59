"""The sections that say what the trainer reads."""

from typing import Annotated, Literal

from pydantic import Field

from zerojax.config.schema.fields import NUMBER, Count, CountOrZero, NameOrFolder, Paths, Section, Text


class DataConfig(Section):
    """The trainer's data, and how it is tokenised."""

    path: Paths | None = None
    """The trainer reads its [training data](data.md) from this file, folder or glob, or from a list of them. If it is
    null, it trains on the documentation that comes with Python."""
    sequence_length: Count = 128
    """Each row of a batch has this many tokens."""
    tokenizer: NameOrFolder | None = None
    """Text is tokenised with the [tokenizer](data.md#tokenizers) of this Hugging Face model, given as a name or a
    folder, or with one token per byte if it is `bytes`. If it is null, the tokenizer of `model.pretrained` is used, or
    `bytes` without one."""
    text_field: Text = "text"
    """In a JSON or JSON Lines file, the text of each record is read from this field."""
    chat_template: Text | None = None
    """Conversations are formatted with the Jinja template in this file. If it is null, the tokenizer's own chat
    template is used."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    """The token ids in `.bin` files have this dtype. `auto` is uint16 if the vocabulary fits in it, and uint32
    otherwise."""
    cache_dir: Text | None = None
    """Tokenised text is [cached](data.md#the-cache) in this folder. If it is null, the folder is `zerojax` in
    `$XDG_CACHE_HOME` or `~/.cache`."""


class EvalConfig(Section):
    """The trainer's evaluation on held-out data."""

    every: CountOrZero = 100
    """The trainer computes the [loss on held-out data](data.md#held-out-loss) at this interval of steps, and also
    before the first step and after the last. 0 turns evaluation off, so that no rows are held out."""
    path: Paths | None = None
    """The trainer evaluates on these files, folders or globs, and leaves them out of the training data. If it is null,
    it holds out some rows of `data.path` instead."""
    fraction: Annotated[float, Field(gt=0, le=0.5), NUMBER] = 0.02
    """Without `eval.path`, this fraction of the rows is held out of training for evaluation."""
    max_rows: Count = 512
    """Without `eval.path`, at most this many rows are held out for evaluation."""
