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


class SampleConfig(Section):
    """The text that the trainer generates at the end of a run."""

    tokens: CountOrZero = 64
    """At the end of a run, the trainer generates up to this many tokens as a sample of the model's text. 0 turns the
    sample off."""
    prompt: Text | None = None
    """The sample continues this text, or with chat data replies to it as a user's message. If it is null, the prompt is
    taken from the held-out data."""
    temperature: NonNegative = 0.7
    """The sample's tokens are drawn at this softmax temperature. 0 always takes the most likely token."""


class RunConfig(Section):
    """The length of a run, and where its results go."""

    steps: Count = 300
    """The trainer stops after this step, counting the steps before a resume. The learning-rate decay also ends here
    unless `schedule.total_steps` is set, even if you write your own training loop."""
    dir: Text = "runs/tiny"
    """The trainer writes its [logs and other files](trainer.md#files-in-rundir) to this folder, and resumes the run
    that it finds there."""
    resume_from: Count | None = None
    """The trainer [goes back](trainer.md#going-back-to-an-earlier-step) to the checkpoint of this step, and sets later
    ones aside. If it is null, the trainer resumes from the newest checkpoint."""
    export: Text | None = None
    """At the end of the run, the trainer [exports](fine-tuning.md#export) the model to this folder in Hugging Face's
    format. If it is null, nothing is exported."""


class CheckpointConfig(Section):
    """When and where checkpoints are saved."""

    every: CountOrZero = 100
    """The trainer saves a checkpoint at this interval of steps, and also at the end and when a signal stops it. 0 turns
    all of these off."""
    keep: Count = 3
    """After each save, only this many of the newest checkpoints are kept, along with the
    [last from before any skipped steps](checkpoints.md#which-checkpoints-are-kept). The default applies only to the
    trainer: `engine.save` keeps every checkpoint unless this key or its own `keep` argument is set."""
    dir: Text | None = None
    """The trainer saves its checkpoints in this local folder or `gs://` path. If it is null, they go to `checkpoints`
    in `run.dir`."""
    timeout_seconds: Positive = 60.0
    """In a job with several processes, `engine.save` and `engine.load` wait this many seconds for all processes to make
    the same call, and then raise an error."""
