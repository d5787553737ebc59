"""The trainer's sections."""

from typing import Annotated, Literal

from pydantic import Field

from zerojax.config.schema.fields import (
    NUMBER,
    Count,
    CountOrZero,
    NameOrFolder,
    NonNegative,
    Paths,
    Positive,
    Section,
    Text,
)


class DataConfig(Section):
    path: Paths | None = None
    """[Files, folders or globs](data.md); null is Python's own documentation."""
    sequence_length: Count = 128
    """Tokens a row."""
    tokenizer: NameOrFolder | None = None
    """`bytes`, or a model's name or folder; null is the pretrained model's, else bytes."""
    text_field: Text = "text"
    """The field of a JSON line that holds its text."""
    chat_template: Text | None = None
    """A Jinja file, in place of the tokenizer's template."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    """Of `.bin` files. `auto` is uint16 if the vocabulary fits, else uint32."""
    cache_dir: Text | None = None
    """Where tokens are cached; null is the user's cache folder."""


class EvalConfig(Section):
    every: CountOrZero = 100
    """Steps between evaluations; 0 holds nothing out."""
    path: Paths | None = None
    """Files to evaluate on, in place of held-out rows."""
    fraction: Annotated[float, Field(gt=0, le=0.5), NUMBER] = 0.02
    """The share of the rows that is held out."""
    max_rows: Count = 512
    """The most rows that are held out."""


class SampleConfig(Section):
    tokens: CountOrZero = 64
    """The length of the sample at the end; 0 is none."""
    prompt: Text | None = None
    """Its start, which for chat data is the user's message; null is taken from the held-out data."""
    temperature: NonNegative = 0.7
    """0 takes the likeliest token."""


class RunConfig(Section):
    steps: Count = 300
    """The last step."""
    dir: Text = "runs/tiny"
    """Where the run's files go."""
    export: Text | None = None
    """A folder to [export](fine-tuning.md#export) to at the end."""


class CheckpointConfig(Section):
    every: CountOrZero = 100
    """Steps between checkpoints, with one more at the end or on a signal; 0 writes none at all."""
    keep: Count = 3
    """How many of the newest to keep. `engine.save` keeps all unless this is set."""
    dir: Text | None = None
    """Where they go, locally or at `gs://`; null is `checkpoints` in `run.dir`."""
    timeout_seconds: Positive = 60.0
    """How long `save` and `load` wait for the other processes to call them too."""
