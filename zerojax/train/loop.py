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
from zerojax.export.run import export_checkpoint, write_assets
from zerojax.export.sources import check_not_diverged, find_best
from zerojax.kernels.selection import without_kernels
from zerojax.offload.limits import lift_pinned_limit
from zerojax.pipeline.units import check_length
from zerojax.runtime.hosts import Hosts
from zerojax.sharding.mesh import make_mesh
from zerojax.tasks import BaseTask, TaskData, TaskSource, resolve_task
from zerojax.train.best import best_so_far
from zerojax.train.compilation_cache import drop_unless_shared
from zerojax.train.console import printable
from zerojax.train.data_changes import Earlier, RunData, check_evaluation, check_finished, open_data
from zerojax.train.epochs import with_steps
from zerojax.train.evaluation import evaluate_held_out
from zerojax.train.export_target import check_export
from zerojax.train.last_step import StopRequest
from zerojax.train.loggers import Logger, find_loggers, weights_and_biases
from zerojax.train.peaks import peak_flops
from zerojax.train.profiler import Profiler
from zerojax.train.reporter import Reporter
from zerojax.train.run_directory import RunDirectory
from zerojax.train.saves import Saver
from zerojax.train.settings import as_started
from zerojax.train.side_output import warning_on_failure

_log = logging.getLogger("zerojax")
_PATIENCE = 86400  # seconds that a host may take to download, tokenise or export; a dead one is noticed sooner


def run(
    config: Config,
    seconds: float,
    source: TaskSource = None,
    loggers: Sequence[Logger | str] = (),
    *,
    may_exit: bool = False,
) -> Engine | None:
    """Runs or resumes `config` on every process, each waiting at most `seconds` for the others."""
    if source is None:  # before any download
        check_length(config.data.sequence_length, config.pipeline.sequence_chunks)
    lift_pinned_limit(config.zero, offloads_layers=config.layers.offload)
    hosts = Hosts.of()
    given = config.model_dump(mode="json", exclude={"data": {"path", "cache_dir"}, "eval": {"path"}})
    # The same text may lie elsewhere on each host.
    _check_hosts_agree(hosts, given | {"--task": source is not None}, seconds)
    drop_unless_shared(hosts, seconds)
    hooks = hosts.all_succeed(
        "find the loggers", lambda: find_loggers(loggers, config.report.wandb) if hosts.is_leader else [], seconds
    )
    config, task = hosts.all_succeed(
        "make the task", lambda: resolve_task(config, source, for_training=True), _PATIENCE
    )
    batch = resolve_batch(config.batch, make_mesh(config.mesh, None, config.pipeline.stages))
    config = config.model_copy(update={"batch": batch})
    folder, engine, opened = _folder(config), None, None
    with contextlib.ExitStack() as held:
        hosts.from_leader("claim run.dir", lambda: held.enter_context(folder.claimed()), seconds)
        if out := config.run.export:
            hosts.from_leader("check run.export", lambda: check_export(folder, out, config.model), seconds)
        began = hosts.from_leader("read the run's config", folder.earlier_config, seconds)
        config = as_started(config, began, has_own_optimizer=task.optimizer is not None)
        folder = _folder(config)
        earlier = _earlier(lambda: folder.resumed(task.kind), hosts, seconds)
        if config.run.epochs:
            opened = open_data(config, task, earlier, hosts, seconds)
            position = (earlier.step, earlier.rows_seen - opened.start) if earlier else (0, 0)
            config = with_steps(config, opened.data, *position)
            folder = _folder(config)
        step = hosts.from_leader("read run.dir", folder.steps_done, seconds)
        if step >= config.run.steps:
            if earlier is None:
                earlier, opened = _earlier(lambda: folder.finished_unsaved(step), hosts, seconds), None
            if earlier:
                check_finished(config, task, earlier, opened, hosts, seconds)
            key = "run.epochs" if config.run.epochs else "run.steps"
            _say(f"{folder.path} is already finished, at step {step}; raise {key} to extend it")
            hosts.from_leader("complete the logs", lambda: folder.complete_logs(step), seconds)
        else:
            if config.checkpoint.every:
                check_writable_and_shared(folder.checkpoints, hosts, seconds)
            opened = opened or open_data(config, task, earlier, hosts, seconds)
            check_evaluation(config, task, opened.data)
            if config.report.rows:
                _say(printable(task.show_rows(opened.data, config.report.rows, config.seed)))
            if wandb := config.report.wandb:
                start = weights_and_biases(wandb, folder.path, config.model_dump(mode="json"))
                hosts.from_leader("start W&B", lambda: hooks.append(held.enter_context(start)), _PATIENCE)
            engine, evaluated = _start(config, task, opened, folder, step, hosts, seconds)
            with StopRequest(hosts, seconds, may_exit=may_exit) as stop:
                step = _run_steps(engine, task, opened, folder, stop, step, evaluated, hosts, hooks, seconds)
            if step < config.run.steps:
                saved = (
                    "saved; the same command resumes"
                    if config.checkpoint.every
                    else "not saved, as checkpoint.every is 0"
                )
                _say(f"stopped by a signal at step {step}: {saved}")
                return engine
            with without_kernels():
                text = printable(task.sample(engine) or "")
            if text and hosts.is_leader:
                _say(f"sample:\n{text}")
                with warning_on_failure(folder.path / "sample.txt"):
                    (folder.path / "sample.txt").write_text(text, "utf-8")
            _say(f"done: {folder.metrics.path}" + f" on {socket.gethostname()}" * (len(hosts.processes) > 1))
        if out:
            exported = hosts.from_leader("export", lambda: _export(folder, config.run, step), _PATIENCE)
            _say(f"exported step {exported} to {out}")
    return engine


def _folder(config: Config) -> RunDirectory:
    return RunDirectory(config.run, config.checkpoint, config.model_dump(mode="json"))


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _export(folder: RunDirectory, config: RunConfig, last: int) -> int:
    out = str(config.export)
    if not config.export_best:
        check_not_diverged(CheckpointReader.open_alone(folder.checkpoints, config.resume_from and last))
    try:
        step = find_best(folder.checkpoints) if config.export_best else config.resume_from and last
        return export_checkpoint(CheckpointReader.open_alone(folder.checkpoints, step), folder.path, out)
    except Exception:
        _log.warning("the model is saved; to export it, run python -m zerojax.export %s %s", folder.checkpoints, out)
        raise


def _earlier(read: Callable[[], Earlier | None], hosts: Hosts, seconds: float) -> Earlier | None:
    fields = hosts.from_leader("find the position", read, seconds)
    return Earlier(*fields) if fields else None


def _start(
    config: Config, task: BaseTask, opened: RunData, folder: RunDirectory, step: int, hosts: Hosts, seconds: float
) -> tuple[Engine, int]:
    """The engine at `step` and the last step that was evaluated, with the folder made ready for the steps after it."""
    engine = hosts.all_succeed(
        "build the model",
        lambda: initialize(
            task.builder(needs_values=not step), task.loss_fn, config, eval_fn=task.eval_fn, optimizer=task.optimizer
        ),
        _PATIENCE,
    )
    if step:
        engine.load(folder.checkpoints, step)
    assert config.batch.size
    batch = task.batch_shapes(len(engine.local_rows(config.batch.size))) if config.mesh.tensor > 1 else None
    _say(f"{engine.summary(batch)}\n{_describe(config, task, opened.data, is_resumed=step > 0)}")
    if step:
        _say(f"resuming from step {step} in {folder.checkpoints}")
    if opened.change:
        _say(f"starting a new pass over the data, since {opened.change}")
    evaluated = hosts.from_leader("start", lambda: folder.start(step, _layout(engine), opened.record()), seconds)
    hosts.from_leader("keep the tokenizer", lambda: write_assets(folder.path, task), _PATIENCE)
    return engine, evaluated


def _layout(engine: Engine) -> dict[str, Any]:
    return {
        "mesh": dict(engine.mesh.shape),
        "ticks": engine.schedule.ticks if engine.schedule else engine.config.batch.microbatches,
        "bubble": float(engine.schedule.bubble) if engine.schedule else 0.0,
        "processes": len({device.process_index for device in engine.mesh.devices.flat}),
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
    seconds: float,
) -> int:
    """Steps on from `step` to the end or a signal, and returns the last step, whose checkpoint is complete."""
    config, logs, data = engine.config, hosts.is_leader, opened.data
    rows, last, position = config.batch.size, config.run.steps, engine.rows_seen - opened.start
    assert rows
    extra = opened.record() | {"task": task.kind}  # it may read records, so it comes before the stream's thread
    stream = batches(data.training, rows=rows, seed=config.seed, first_row=position, local_rows=engine.local_rows(rows))
    peak, flops = peak_flops(engine.mesh.devices.flat[0].device_kind), task.count_flops(engine.update_specs)
    reporter = Reporter(
        folder if logs else None,
        range(step + 1, last + 1),
        rows=rows,
        tokens_per_row=task.tokens_per_row,
        seconds_at_peak=peak and flops and rows * flops / (peak * engine.mesh.size),
        tensorboard=config.report.tensorboard,
        loggers=loggers,
    )
    profiler = Profiler(folder.path, config.report.profile_steps, step + 1, last)
    fingerprint, best = data.held_out_identity.fingerprint, None
    if step and data.held_out.size and config.checkpoint.keep_best:
        best = hosts.from_leader("find the best step", lambda: best_so_far(folder.checkpoints, fingerprint), seconds)
    saver = Saver(engine, folder, reporter, step, extra, best, is_leader=logs)

    def evaluate() -> None:
        if data.held_out.size and evaluated < step and (step % config.eval.every == 0 or step == last):
            with reporter.paused():
                result = evaluate_held_out(engine, data, stop)
                with stop.deferring_errors():
                    reporter.add_evaluation(step, result, None if data.has_padding else data.held_out.size)
            saver.add_evaluation(step, float(result["loss"]), fingerprint)

    is_stepping, first = False, step + 1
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
    if logs and int(engine.state.skipped_in_a_row):
        _log.warning("the last step was skipped, so the run may have diverged. %s", saver.way_back())
    return step


def _may_be_a_lost_peer(error: Exception) -> bool:
    is_from_a_collective = isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" not in str(error)
    return jax.process_count() > 1 and (isinstance(error, PeerError) or is_from_a_collective)


def _check_hosts_agree(hosts: Hosts, own: dict[str, Any], seconds: float) -> None:
    (first, expected), *others = hosts.exchange("compare configs", own, seconds).items()
    for process, theirs in others:
        if changes := changed_keys(expected, theirs):
            raise ConfigError(
                f"processes {first} and {process} have different configs or data: "
                f"{format_list(map(str, changes), 12)}; start all of them with the same files and settings"
            )
