"""Wires the model, the data and the engine together, and runs the steps."""

import contextlib
import logging
from typing import Any

import numpy as np
from flax import nnx

from zerojax.checkpoint import read_manifest
from zerojax.config import Config
from zerojax.config.comparing import changed_keys
from zerojax.data import batches, fingerprint, read_corpus
from zerojax.engine import Engine, initialize
from zerojax.engine.batches import check_length
from zerojax.errors import ConfigError, some
from zerojax.hosts import Hosts
from zerojax.models import Llama, language_model_loss
from zerojax.train.reporter import Reporter
from zerojax.train.run_directory import RunDirectory
from zerojax.train.stopping import StopRequest

_log = logging.getLogger("zerojax")


def train(config: Config, seconds: float) -> None:
    """Runs or resumes `config` on every process, each waiting at most `seconds` for the others."""
    if config.model.pretrained:
        raise ConfigError("model.pretrained: this version of zerojax does not load pretrained models; set it to null")
    check_length(config.data.sequence_length, config.pipeline.sequence_chunks)
    hosts = Hosts.of()
    say = print if hosts.is_leader else lambda *_, **__: None
    with StopRequest(hosts, seconds) as stop, contextlib.ExitStack() as claim:
        tokens = hosts.all_succeed("read the data", lambda: read_corpus(config.data, config.model.vocab_size), seconds)
        _check_hosts_agree(hosts, config, tokens, seconds)
        run = RunDirectory(config)
        hosts.from_leader("claim run.dir", lambda: claim.enter_context(run.claimed()), seconds)
        step = hosts.from_leader("read run.dir", run.steps_done, seconds)
        if step >= config.run.steps:
            say(f"{run.path} is already finished, at step {step}; raise run.steps to extend it")
            return

        engine = initialize(lambda: Llama(config.model, nnx.Rngs(config.seed)), language_model_loss, config)
        say(engine.summary())
        batch = f"{config.batch.size} rows x {config.data.sequence_length}"
        say(f"data: {len(tokens):,} tokens; {config.run.steps} steps of {batch}", flush=True)
        if step:
            engine.load(run.checkpoints, step)
            say(f"resuming from step {step} in {run.checkpoints}")
            if hosts.is_leader and read_manifest(run.checkpoints, step).extra != {"data": fingerprint(tokens)}:
                _log.warning("the text is not the one that the checkpoint was trained on")
        hosts.from_leader("start", lambda: run.start(engine, step), seconds)

        step = _run_steps(engine, tokens, run, stop, step, hosts.is_leader)
        if step == config.run.steps:
            say(f"done: {run.metrics.path}")
        else:
            saved = (
                "saved; the same command resumes" if config.checkpoint.every else "checkpoint.every is 0, so not saved"
            )
            say(f"stopped by a signal at step {step}: {saved}")


def _run_steps(engine: Engine, tokens: np.ndarray, run: RunDirectory, stop: StopRequest, step: int, logs: bool) -> int:
    """Steps on from `step` to the end or a signal, and returns the last step, whose checkpoint is complete."""
    config = engine.config
    rows, length, every = config.batch.size, config.data.sequence_length, config.checkpoint.every
    assert rows
    stream = batches(
        tokens,
        rows=rows,
        length=length,
        seed=config.seed,
        first_row=engine.rows_seen,
        local_rows=engine.local_rows(rows),
    )
    reporter = Reporter(run.metrics if logs else None, step + 1, config.run.steps, rows * length)

    def save() -> None:
        reporter.flush()  # first, or a resume could find a checkpoint whose step has no line
        engine.save(run.checkpoints, keep=config.checkpoint.keep, extra={"data": fingerprint(tokens)})

    saved = step
    with reporter, contextlib.closing(stream):
        while step < config.run.steps and not stop.agreed():
            reporter.add(engine.step(next(stream)))
            step += 1
            if every and step % every == 0:
                save()
                saved = step
        if every and saved < step:
            save()
    engine.wait()
    return step


def _check_hosts_agree(hosts: Hosts, config: Config, tokens: np.ndarray, seconds: float) -> None:
    own: dict[str, Any] = config.model_dump(mode="json") | {"the text's fingerprint": fingerprint(tokens)}
    own["data"]["path"] = None  # the same text may lie elsewhere on each host
    (first, expected), *others = hosts.exchange("compare configs", own, seconds).items()
    for process, theirs in others:
        if changes := changed_keys(expected, theirs):
            raise ConfigError(
                f"processes {first} and {process} have different configs or data: {some(changes, 12)}; "
                "start all of them with the same files and settings"
            )
