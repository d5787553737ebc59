"""The sections that say what the trainer reads."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from zerojax.config.schema.fields import (
    NUMBER,
    Count,
    CountOrZero,
    NameOrFolder,
    Paths,
    Positive,
    Section,
    Text,
    as_list,
)


class DataConfig(Section):
    """The trainer's data, and how it is tokenised."""

    path: Paths | None = None
    """The trainer reads its [training data](data.md) from this file, folder or glob, which is local or a `gs://` path,
    or from a list of them. If it is null, it trains on the documentation that comes with Python."""
    weights: Annotated[tuple[Positive, ...], BeforeValidator(as_list)] | None = None
    """The entries of `data.path` are [mixed](data.md#mixtures) in these proportions of rows, with one number for each
    entry. If it is null, they make one corpus."""
    sequence_length: Count = 128
    """Each row of a batch has this many tokens."""
    tokenizer: NameOrFolder | None = None
    """Text is tokenised with the [tokenizer](data.md#tokenizers) of this Hugging Face model, given as a name or a
    folder, or with one token per byte if it is `bytes`. If it is null, the tokenizer of `model.pretrained` is used, or
    `bytes` without one."""
    text_field: Text = "text"
    """The text of each record is read from this field, or in a table from this column."""
    ignore_fields: Annotated[tuple[Text, ...], BeforeValidator(as_list)] = ()
    """These fields of records and of their messages, or these columns of tables, are not read. A record is refused if
    its [form](data.md#records) has no place for one of its parts, unless that is named here."""
    skip_long_examples: bool = False
    """Whether to leave out each chat, and each prompt with its completion, that is [longer than a row](data.md#rows).
    Otherwise such an example is an error."""
    chat_template: Text | None = None
    """Conversations are formatted with the Jinja template in this file. If it is null, the tokenizer's own chat
    template is used."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    """The token ids in `.bin` files have this dtype. `auto` is uint16 if the vocabulary fits in it, and uint32
    otherwise."""
    cache_dir: Text | None = None
    """Tokenised text is [cached](data.md#the-cache) in this folder. If it is null, the folder is `zerojax` in
    `$XDG_CACHE_HOME` or `~/.cache`."""

    @model_validator(mode="after")
    def _one_weight_for_each_path(self) -> Self:
        paths = len(as_list(self.path or ()))
        if self.weights is not None and len(self.weights) != paths:
            raise ValueError(
                f"data.weights needs one number for each entry of data.path, which has {paths}, and it has "
                f"{len(self.weights)}; for example, data.path=[a.parquet,b.csv] data.weights=[3,1]"
            )
        return self


class EvalConfig(Section):
    """The trainer's evaluation on held-out data."""

    every: CountOrZero = 100
    """The trainer computes the [loss on held-out data](data.md#held-out-loss) at this interval of steps, and also
    before the first step and after the last. 0 turns evaluation off, so that no rows are held out."""
    path: Paths | None = None
    """The trainer evaluates on these files, folders or globs, and leaves them out of the training data. If it is null,
    it holds out some rows of `data.path` instead."""
    fraction: Annotated[float, Field(gt=0, le=0.5), NUMBER] = 0.02
    """Without `eval.path`, about this fraction of the data is held out of training for evaluation. Your own task holds
    rows out only if you set this."""
    max_rows: Count = 512
    """Without `eval.path`, at most this many rows are held out for evaluation."""
