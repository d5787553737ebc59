"""Wires a task and the engine together, and runs the steps."""

import contextlib
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

import jax

from zerojax.checkpoint.probe import check_writable_and_shared
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config import Config
from zerojax.config.differences import changed_keys
from zerojax.config.schema import RunConfig
from zerojax.data.batches import batches
from zerojax.engine.batches import resolve_batch
from zerojax.engine.engine import Engine
from zerojax.engine.initialize import initialize
from zerojax.errors import ConfigError, DivergedError, PeerError, format_list
from zerojax.export.run import export_checkpoint, fits_transformers, write_assets
from zerojax.export.sources import check_not_diverged, find_best
from zerojax.export.target import probe_target
from zerojax.files.paths import local_folder
from zerojax.kernels.selection import without_kernels
from zerojax.offload.limits import lift_pinned_limit
from zerojax.pipeline.units import check_length
from zerojax.runtime.hosts import PATIENCE, Hosts
from zerojax.runtime.machines import peak_flops
from zerojax.sharding.mesh import make_mesh
from zerojax.tasks import BaseTask, TaskData, TaskSource, resolve_task
from zerojax.train.compilation_cache import drop_unless_shared
from zerojax.train.console import printable
from zerojax.train.data_changes import Earlier, RunData, check_evaluation, check_finished, open_data, with_steps
from zerojax.train.evaluation import evaluate_held_out
from zerojax.train.last_step import StopRequest
from zerojax.train.loggers import Logger, find_loggers, weights_and_biases
from zerojax.train.profiler import Profiler
from zerojax.train.progress import Progress
from zerojax.train.reporter import Reporter
from zerojax.train.run_directory import RunDirectory
from zerojax.train.run_files import RunFiles
from zerojax.train.saves import Saver
from zerojax.train.settings import as_started
from zerojax.train.side_output import warning_on_failure

_log = logging.getLogger("zerojax")


def run(
    config: Config, seconds: float, source: TaskSource, loggers: Sequence[Logger | str], *, may_exit: bool = False
) -> Engine | None:
    """Runs or resumes `config` on every process, each waiting at most `seconds` for the others."""
    if source is None:  # before any download
        check_length(config.data.sequence_length, config.pipeline.sequence_chunks)
    lift_pinned_limit(config.zero, offloads_layers=config.layers.offload or config.layers.remat == "auto")
    hosts = Hosts.of(seconds=seconds)
    given = config.model_dump(mode="json", exclude={"data": {"path", "cache_dir"}, "eval": {"path"}})
    # The same text may lie elsewhere on each host.
    _check_hosts_agree(hosts, given | {"--task": source is not None})
    drop_unless_shared(hosts)
    wandb = config.report.wandb
    hooks = hosts.all_succeed("find the loggers", lambda: find_loggers(loggers, wandb) if hosts.is_leader else [])
    config, task = hosts.all_succeed("make the task", lambda: resolve_task(config, source, for_training=True), PATIENCE)
    batch = resolve_batch(config.batch, make_mesh(config.mesh, None, config.pipeline.stages))
    config = config.model_copy(update={"batch": batch})
    folder, engine, opened = RunDirectory(config), None, None
    with contextlib.ExitStack() as held:
        hosts.from_leader("claim run.dir", lambda: held.enter_context(folder.claimed()))
        if out := config.run.export:
            hosts.from_leader("check run.export", lambda: _check_export(folder, config))
        began = hosts.from_leader("read the run's config", folder.earlier_config)
        config = as_started(config, began, has_own_optimizer=task.optimizer is not None)
        folder = RunDirectory(config)
        earlier = _earlier(lambda: folder.resumed(task.kind), hosts)
        if config.run.epochs:
            opened = open_data(config, task, earlier, hosts)
            config = with_steps(config, opened, earlier)
            folder = RunDirectory(config)
        step = hosts.from_leader("read run.dir", folder.steps_done)
        if step >= config.run.steps:
            if earlier is None:
                earlier, opened = _earlier(lambda: folder.finished_unsaved(step), hosts), None
            if earlier:
                check_finished(config, task, earlier, opened, hosts)
            key = "run.epochs" if config.run.epochs else "run.steps"
            _say(f"{folder.path} is already finished, at step {step}; raise {key} to extend it")
            hosts.from_leader("complete the logs", lambda: folder.complete_logs(step))
        else:
            if config.checkpoint.every:
                check_writable_and_shared(folder.checkpoints, hosts, seconds)
            opened = opened or open_data(config, task, earlier, hosts)
            check_evaluation(config, task, opened.data)
            if config.report.rows:
                _say(printable(task.show_rows(opened.data, config.report.rows, config.seed)))
            if wandb:
                start = weights_and_biases(wandb, folder.path, config.model_dump(mode="json"))
                hosts.from_leader("start W&B", lambda: hooks.append(held.enter_context(start)), PATIENCE)
            engine, evaluated = _start(config, task, opened, folder, step, hosts)
            with StopRequest(hosts, may_exit=may_exit) as stop:
                step = _run_steps(engine, task, opened, folder, stop, step, evaluated, hosts, hooks)
            if step < config.run.steps:
                saved, unsaved = "saved; the same command resumes", "not saved, as checkpoint.every is 0"
                _say(f"stopped by a signal at step {step}: {saved if config.checkpoint.every else unsaved}")
                return engine
            with without_kernels():
                text = printable(task.sample(engine) or "")
            if text and hosts.is_leader:
                _say(f"sample:\n{text}")
                with warning_on_failure(folder.path / "sample.txt"):
                    (folder.path / "sample.txt").write_text(text, "utf-8")
            _say(f"done: {folder.metrics.path}" + (f" on {socket.gethostname()}" if len(hosts.processes) > 1 else ""))
        if out:
            exported = hosts.from_leader("export", lambda: _export(folder, config.run, step), PATIENCE)
            _say(f"exported step {exported} to {out}")
    return engine


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _check_export(folder: RunDirectory, config: Config) -> None:
    fits_transformers(config.model)
    out = local_folder(str(config.run.export), "run.export")
    probe_target(folder.path, folder.lineage(), out, folder.written_paths())


def _export(folder: RunDirectory, config: RunConfig, last: int) -> int:
    out = str(config.export)
    if not config.export_best:
        check_not_diverged(CheckpointReader.open_alone(folder.checkpoints, config.resume_from and last))
    try:
        step = find_best(folder.checkpoints) if config.export_best else config.resume_from and last
        reader = CheckpointReader.open_alone(folder.checkpoints, step)
        return export_checkpoint(reader, folder.path, local_folder(out, "run.export"))
    except Exception:
        _log.warning("the model is saved; to export it, run python -m zerojax.export %s %s", folder.checkpoints, out)
        raise


def _earlier(read: Callable[[], Earlier | None], hosts: Hosts) -> Earlier | None:
    fields = hosts.from_leader("find the position", read)
    return Earlier(*fields) if fields else None


def _start(
    config: Config, task: BaseTask, opened: RunData, folder: RunDirectory, step: int, hosts: Hosts
) -> tuple[Engine, int]:
    """The engine at `step` and the last step that was evaluated, with the folder made ready for the steps after it."""
    engine = hosts.all_succeed(
        "build the model",
        lambda: initialize(
            task.builder(needs_values=not step), task.loss_fn, config, eval_fn=task.eval_fn, optimizer=task.optimizer
        ),
        PATIENCE,
    )
    if step:
        engine.load(folder.checkpoints, step)
    assert config.batch.size
    batch = task.batch_shapes(len(engine.local_rows(config.batch.size)))
    _say(f"{engine.summary(batch)}\n{_describe(config, task, opened.data, is_resumed=step > 0)}")
    if step:
        _say(f"resuming from step {step} in {folder.checkpoints}")
    if opened.change:
        _say(f"starting a new pass over the data, since {opened.change}")
    evaluated = hosts.from_leader("start", lambda: folder.start(step, _layout(engine), opened.record()))
    hosts.from_leader("keep the tokenizer", lambda: write_assets(folder.path, task), PATIENCE)
    return engine, evaluated


def _layout(engine: Engine) -> dict[str, Any]:
    return {
        "mesh": dict(engine.mesh.shape),
        "ticks": engine.schedule.ticks if engine.schedule else engine.config.batch.microbatches,
        "bubble": float(engine.schedule.bubble) if engine.schedule else 0.0,
        "processes": len(Hosts.of(engine.mesh).processes),
        "zero_stage": engine.config.zero.stage,
        "bytes_per_device": engine.summary().bytes_per_device,
    }


def _describe(config: Config, task: BaseTask, data: TaskData, *, is_resumed: bool) -> str:
    assert config.batch.size
    held_out = f"{data.held_out.size:,} held out" if data.held_out.size else "none held out"
    if config.eval.every and not data.held_out.size and data.has_padding:
        held_out += " (set eval.path)" if is_resumed else " (too few; raise eval.fraction or set eval.path)"
    length = f" x {task.tokens_per_row}" if task.tokens_per_row else ""
    steps = f"{config.run.steps} steps of {config.batch.size} rows{length}"
    if not data.has_epochs:
        return f"data: {data.amount}, and {held_out}; {steps}"
    passes = config.run.steps * config.batch.size / data.training.size
    return (
        f"data: {data.amount}, {data.training.size:,} rows to train on and {held_out}; {steps} make {passes:.3g} passes"
    )


def _run_steps(
    engine: Engine,
    task: BaseTask,
    opened: RunData,
    folder: RunDirectory,
    stop: StopRequest,
    step: int,
    evaluated: int,
    hosts: Hosts,
    loggers: Sequence[Logger],
) -> int:
    """Steps on from `step` to the end or a signal, and returns the last step, whose checkpoint is complete."""
    config, data, first = engine.config, opened.data, step + 1
    rows, last, position = config.batch.size, config.run.steps, engine.rows_seen - opened.start
    assert rows
    extra = opened.record() | {"task": task.kind}  # it may read records, so it comes before the stream's thread
    stream = batches(data.training, rows=rows, seed=config.seed, first_row=position, local_rows=engine.local_rows(rows))
    peak, flops = peak_flops(engine.mesh.devices.flat[0].device_kind), task.count_flops(engine.update_specs)
    files = RunFiles(folder, first, loggers, tensorboard=config.report.tensorboard) if hosts.is_leader else None
    progress = Progress(first, last, rows * (task.tokens_per_row or 1), "tokens" if task.tokens_per_row else "rows")
    reporter = Reporter(files, progress, peak and flops and rows * flops / (peak * engine.mesh.size))
    profiler = Profiler(folder.path, config.report.profile_steps, first, last)
    saver, fingerprint = Saver(engine, folder, reporter, hosts, step, extra), data.held_out_identity.fingerprint
    if step and data.held_out.size and config.checkpoint.keep_best:
        saver.recall_best(fingerprint)

    def evaluate() -> None:
        if data.held_out.size and evaluated < step and (step % config.eval.every == 0 or step == last):
            with reporter.paused():
                result = evaluate_held_out(engine, data, stop)
                with stop.deferring_errors():
                    counts_tokens = data.has_padding and not data.counts_rows
                    reporter.add_evaluation(step, result, None if counts_tokens else data.held_out.size)
            saver.add_evaluation(step, float(result["loss"]), fingerprint)

    is_stepping = False
    with reporter, contextlib.closing(profiler), contextlib.closing(stream):
        try:
            evaluate()
            while step < last:
                with stop.deferring_errors():
                    batch = next(stream)
                if stop.agreed():
                    break
                with profiler.step(step + 1, engine):
                    is_stepping = True
                    metrics = engine.step(batch)
                    is_stepping, step = False, step + 1
                    with stop.deferring_errors():
                        if step == first and config.compiler.kernels != "xla":
                            _say("\n".join(engine.summary().kernels))
                        reporter.add(metrics)
                evaluate()
                saver.save_if_due(step)
            saver.finish(step)
            stop.agreed()  # for an error that was deferred in the last step
        except DivergedError as error:
            raise DivergedError(f"{error}. {saver.way_back()}") from None
        except Exception as error:
            if stop.has_failed or not (is_stepping or _may_be_a_lost_peer(error)):
                saver.rescue(step, error)
            raise
    if saver.best:
        _say(f"the best checkpoint is step {saver.best['step']}, with a held-out loss of {saver.best['loss']:.4f}")
    if hosts.is_leader and int(engine.state.skipped_in_a_row):
        _log.warning("the last step was skipped, so the run may have diverged. %s", saver.way_back())
    return step


def _may_be_a_lost_peer(error: Exception) -> bool:
    is_from_a_collective = isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" not in str(error)
    return jax.process_count() > 1 and (isinstance(error, PeerError) or is_from_a_collective)


def _check_hosts_agree(hosts: Hosts, settings: dict[str, Any]) -> None:
    (first, expected), *others = hosts.exchange("compare configs", settings).items()
    for process, theirs in others:
        if changes := changed_keys(expected, theirs):
            raise ConfigError(
                f"processes {first} and {process} have different configs or data: "
                f"{format_list(map(str, changes), 12)}; start all of them with the same files and settings"
            )
