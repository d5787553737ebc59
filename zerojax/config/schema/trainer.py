"""The sections that say how the trainer runs, and what it keeps."""

from zerojax.config.schema.fields import Count, CountOrZero, NonNegative, Positive, Section, Text


class PreferenceConfig(Section):
    """Direct preference optimisation (DPO), for [preference pairs](fine-tuning.md#preference-pairs)."""

    beta: Positive = 0.1
    """Each answer's log-ratio to the reference model is multiplied by this. A larger value keeps the model closer to
    the reference."""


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
    unless `schedule.total_steps` is set. In your own training loop, the default does not count as a length."""
    epochs: Positive | None = None
    """If this is set, the trainer makes this many passes over the training rows, rounded up to a whole step, and
    replaces `run.steps` with that number of steps."""
    dir: Text = "runs/tiny"
    """The trainer writes its [logs and other files](trainer.md#files-in-rundir) to this folder, and resumes the run
    that it finds there."""
    resume_from: Count | None = None
    """The trainer [goes back](trainer.md#going-back-to-an-earlier-step) to the checkpoint of this step, and sets later
    ones aside. If it is null, the trainer resumes from the newest checkpoint."""
    allow_new_data: bool = False
    """If true, a run may resume on [other data](trainer.md#when-the-data-has-changed) than its checkpoint's, and starts
    a new pass over it. If false, the trainer refuses to start."""
    export: Text | None = None
    """At the end of the run, the trainer [exports](models.md#export) the model to this folder in Hugging Face's
    format, or [as plain tensors](trainer.md#export) for your own task. If it is null, nothing is exported."""
    export_best: bool = False
    """If true, `run.export` gets the [checkpoint with the lowest held-out loss](trainer.md#the-best-checkpoint) instead
    of the last."""


class CheckpointConfig(Section):
    """When and where checkpoints are saved."""

    every: CountOrZero = 100
    """The trainer saves a checkpoint at this interval of steps, and also at the end and when a signal stops it. 0 turns
    all of these off."""
    keep: Count = 3
    """After each save, only this many of the newest checkpoints are kept, along with the
    [last from before any skipped steps](checkpoints.md#which-checkpoints-are-kept). The default applies only to the
    trainer: `engine.save` keeps every checkpoint unless this key or its own `keep` argument is set."""
    keep_best: bool = True
    """If true, the trainer also saves and keeps the [step with the lowest held-out
    loss](trainer.md#the-best-checkpoint)."""
    dir: Text | None = None
    """The trainer saves its checkpoints in this local folder or `gs://` path. If it is null, they go to `checkpoints`
    in `run.dir`."""
    timeout_seconds: Positive = 60.0
    """In a job with several processes, `engine.save` and `engine.load` wait this many seconds for all processes to make
    the same call, and then raise an error."""
