"""Wires the model, the data and the engine together, and runs the steps."""

import contextlib
import time
from typing import Any

import jax
from flax import nnx

from zerojax.config import Config
from zerojax.data import batches, read_corpus
from zerojax.engine import initialize
from zerojax.errors import ConfigError
from zerojax.models import Llama, language_model_loss
from zerojax.train.progress import Progress
from zerojax.train.records import RunDirectory


def train(config: Config) -> None:
    if config.model.pretrained:
        raise ConfigError("model.pretrained: this version of zerojax does not load pretrained models; set it to null")
    rows, length, steps = config.batch.size, config.data.sequence_length, config.run.steps
    assert rows
    tokens = read_corpus(config.data, config.model.vocab_size)
    run = RunDirectory(config.run.dir)
    engine = initialize(lambda: Llama(config.model, nnx.Rngs(config.seed)), language_model_loss, config)
    run.write_layout(engine)
    print(engine.summary())
    print(f"data: {len(tokens):,} tokens; {steps} steps of {rows} rows x {length}", flush=True)

    stream = batches(tokens, rows=rows, length=length, seed=config.seed)
    with Progress(1, steps, rows * length) as progress, contextlib.closing(stream):
        clock = time.perf_counter()

        def log(metrics: dict[str, Any]) -> None:
            nonlocal clock
            record = {"step": 0} | {name: value.item() for name, value in jax.device_get(metrics).items()}
            started, clock = clock, time.perf_counter()
            record["tokens_per_second"] = rows * length / (clock - started)
            run.append_metrics(record)
            progress.show(record)

        # Each step is logged while the next one runs, so the devices never wait for the host.
        running = engine.step(next(stream))
        for _ in range(1, steps):
            finished, running = running, engine.step(next(stream))
            log(finished)
        log(running)
        engine.wait()
    print(f"done: {run.metrics}")
