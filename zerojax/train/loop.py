"""Wires the model, the data and the engine together, and runs the steps."""

import contextlib
import logging
import socket
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from zerojax.checkpoint import read_manifest
from zerojax.config import Config
from zerojax.config.comparing import changed_keys
from zerojax.data import Dataset, Tokenizer, open_dataset
from zerojax.data.batches import batches
from zerojax.data.documents import DocumentReader
from zerojax.engine import Engine, initialize
from zerojax.engine.batches import check_length
from zerojax.engine.settling import settle_batch
from zerojax.errors import ConfigError, format_list
from zerojax.export.run import check_target, export, has_assets, write_assets
from zerojax.hosts import Hosts
from zerojax.models import Llama, language_model_loss, load_pretrained
from zerojax.models.sampling import check_prompt
from zerojax.sharding.memory import lift_pinned_limit
from zerojax.sharding.mesh import make_mesh
from zerojax.train.compilation_cache import drop_unless_shared
from zerojax.train.evaluation import held_out_loss, sample, sample_prompt
from zerojax.train.profiling import Profiler
from zerojax.train.reporter import Reporter
from zerojax.train.run_directory import RunDirectory
from zerojax.train.settings import with_model
from zerojax.train.stopping import StopRequest

_log = logging.getLogger("zerojax")
_PATIENCE = 86400  # seconds that a host may take to download, tokenise or export; a dead one is noticed sooner


def run(config: Config, seconds: float, *, may_exit: bool = False) -> Engine | None:
    """Runs or resumes `config` on every process, each waiting at most `seconds` for the others."""
    check_length(config.data.sequence_length, config.pipeline.sequence_chunks)
    lift_pinned_limit(config.zero)
    hosts = Hosts.of()
    given = config.model_dump(mode="json", exclude={"data": {"path", "cache_dir"}, "eval": {"path"}})
    _check_hosts_agree(hosts, given, seconds)  # the same text may lie elsewhere on each host
    drop_unless_shared(hosts, seconds)
    config, tokenizer = hosts.all_succeed("fetch the model", lambda: with_model(config), _PATIENCE)
    config = settle_batch(config, make_mesh(config.mesh, None, config.pipeline.stages))
    folder, engine = RunDirectory(config), None
    with contextlib.ExitStack() as claim:
        hosts.from_leader("claim run.dir", lambda: claim.enter_context(folder.claimed()), seconds)
        step = hosts.from_leader("read run.dir", folder.steps_done, seconds)
        if out := config.run.export:
            hosts.from_leader("check run.export", lambda: check_target(folder.path, Path(out).expanduser()), seconds)
        if step >= config.run.steps:
            _say(f"{folder.path} is already finished, at step {step}; raise run.steps to extend it")
            if out:
                hosts.from_leader("keep the tokenizer", lambda: _prepare_export(folder, tokenizer), _PATIENCE)
        else:
            data = _open_data(config, tokenizer, hosts, seconds)
            engine = _start(folder, data, step, hosts, seconds)
            with StopRequest(hosts, seconds, may_exit=may_exit) as stop:
                step = _run_steps(engine, data, folder, stop, step, hosts.is_leader)
            if step < config.run.steps:
                saved = (
                    "saved; the same command resumes"
                    if config.checkpoint.every
                    else "not saved, as checkpoint.every is 0"
                )
                _say(f"stopped by a signal at step {step}: {saved}")
                return engine
            if (text := sample(engine, data)) and hosts.is_leader:
                _say(f"sample:\n{text}")
                (folder.path / "sample.txt").write_text(text, "utf-8")
            _say(f"done: {folder.metrics.path}" + f" on {socket.gethostname()}" * (len(hosts.processes) > 1))
        if out:
            _say(f"exported step {hosts.from_leader('export', lambda: export(folder.path, out), _PATIENCE)} to {out}")
    return engine


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _prepare_export(folder: RunDirectory, tokenizer: Tokenizer) -> None:
    """After a restart, process 0 may be on a host that has the checkpoints, but not the rest of the run's folder."""
    if not has_assets(folder.path):
        folder.write_config()
        write_assets(folder.path, folder.config, DocumentReader(folder.config.data, tokenizer))


def _open_data(config: Config, tokenizer: Tokenizer, hosts: Hosts, seconds: float) -> Dataset:
    vocab_size = config.model.vocab_size
    data = hosts.all_succeed(
        "read the data", lambda: open_dataset(config.data, config.eval, tokenizer, vocab_size), _PATIENCE
    )
    _check_hosts_agree(
        hosts, {"the text's fingerprint": data.fingerprint, "held-out rows": data.held_out.size}, seconds
    )
    if config.sample.tokens:
        check_prompt(sample_prompt(config.sample.prompt, data), vocab_size)
    return data


def _start(folder: RunDirectory, data: Dataset, step: int, hosts: Hosts, seconds: float) -> Engine:
    """The engine at `step`, with the folder made ready for the steps after it."""
    config = folder.config

    def build() -> Llama:
        if config.model.pretrained and not step:
            return load_pretrained(config.model.pretrained, config)
        return Llama(config.model, nnx.Rngs(config.seed))

    engine = hosts.all_succeed("build the model", lambda: initialize(build, language_model_loss, config), _PATIENCE)
    _say(f"{engine.summary()}\n{_describe(config, data)}")
    if step:
        engine.load(folder.checkpoints, step)
        _say(f"resuming from step {step} in {folder.checkpoints}")
        if hosts.is_leader and read_manifest(folder.checkpoints, step).extra != {"data": data.fingerprint}:
            _log.warning("the text is not the one that the checkpoint was trained on")
    hosts.from_leader("start", lambda: folder.start(engine, step), seconds)
    hosts.from_leader("keep the tokenizer", lambda: write_assets(folder.path, config, data.reader), _PATIENCE)
    return engine


def _describe(config: Config, data: Dataset) -> str:
    assert config.batch.size
    held_out = f"{data.held_out.size:,} held out" if data.held_out.size else "none held out"
    if config.eval.every and not data.held_out.size:
        held_out += " (too few; raise eval.fraction or set eval.path)"
    passes = config.run.steps * config.batch.size / data.training.size
    return (
        f"data: {data.training.rows.corpus.tokens:,} tokens, {data.training.size:,} rows to train on and {held_out}; "
        f"{config.run.steps} steps of {config.batch.size} rows x {config.data.sequence_length} make {passes:.3g} passes"
    )


def _run_steps(engine: Engine, data: Dataset, folder: RunDirectory, stop: StopRequest, step: int, logs: bool) -> int:
    """Steps on from `step` to the end or a signal, and returns the last step, whose checkpoint is complete."""
    config = engine.config
    rows, every, last = config.batch.size, config.checkpoint.every, config.run.steps
    assert rows
    stream = batches(
        data.training, rows=rows, seed=config.seed, first_row=engine.rows_seen, local_rows=engine.local_rows(rows)
    )
    reporter = Reporter(folder if logs else None, engine, step + 1)
    profiler = Profiler(folder.path, config.report.profile_steps, step + 1, last)

    def evaluate() -> None:
        if data.held_out.size and (step % config.eval.every == 0 or step == last):
            with reporter.paused():
                reporter.add_evaluation(step, held_out_loss(engine, data.held_out))

    def save() -> None:
        reporter.flush()  # first, or a resume could find a checkpoint whose step has no line
        engine.save(folder.checkpoints, keep=config.checkpoint.keep, extra={"data": data.fingerprint})

    saved = step
    with reporter, contextlib.closing(profiler), contextlib.closing(stream):
        if not step:
            evaluate()
        while step < last and not stop.agreed():
            step += 1
            with profiler.step(step, engine):
                reporter.add(engine.step(next(stream)))
            evaluate()
            if every and step % every == 0:
                save()
                saved = step
        if every and saved < step:
            save()
    engine.wait()
    return step


def _check_hosts_agree(hosts: Hosts, own: dict[str, Any], seconds: float) -> None:
    (first, expected), *others = hosts.exchange("compare configs", own, seconds).items()
    for process, theirs in others:
        if changes := changed_keys(expected, theirs):
            raise ConfigError(
                f"processes {first} and {process} have different configs or data: {format_list(changes, 12)}; "
                "start all of them with the same files and settings"
            )
