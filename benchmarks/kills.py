"""Kills the trainer at random moments, with the disk filling in some, and checks that nothing is lost.

python benchmarks/kills.py [--kills 200] [--seed 0]

A short run is started again and again until it finishes, and then the next one begins. So the kills also fall on
first starts, last saves and exports. A full disk is a limit on the size of the trainer's files (RLIMIT_FSIZE), which
makes its writes fail in the kernel and touches no other process. It needs Linux.
"""

import argparse
import collections
import json
import os
import random
import re
import resource
import select
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1", JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")

# Each trainer is a fork of this process, which imports everything once and never starts a backend.
import jax
import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401

import zerojax.checkpoint.orbax_io
import zerojax.train.events
import zerojax.train.loop  # noqa: F401
from zerojax import checkpoint_steps, read_manifest
from zerojax.runtime.compat import backend_has_started
from zerojax.train import cli, compilation_cache

STEPS = 120
SETTINGS = [
    *["model.layers=1", "model.width=8", "model.heads=1", "model.dropout=0.1", "data.sequence_length=8"],
    *["batch.size=2", "optimizer.name=adamw", "schedule.name=cosine", f"run.steps={STEPS}", "checkpoint.every=5"],
    *["data.path=text.txt", "data.cache_dir=tokens", "eval.every=20", "eval.max_rows=2", "sample.tokens=0"],
]
HANG_SECONDS = 60


class Trainer:
    def __init__(self, run, keep):
        assert not backend_has_started()
        sys.stdout.flush()
        self._pipe, writing = os.pipe()
        self.output, self.has_ended, self.started = "", False, time.monotonic()
        if not (pid := os.fork()):
            os.dup2(writing, 1)
            os.dup2(writing, 2)
            try:
                compilation_cache.keep_compiled_programs()
                os._exit(cli.main([*SETTINGS, f"run.dir={run}", f"run.export={run}-out", f"checkpoint.keep={keep}"]))
            finally:
                traceback.print_exc()
                os._exit(99)
        self.pid = pid
        os.close(writing)

    def watch(self, seconds, until=None):
        """Reads the output for `seconds`. Returns whether the process ended or printed `until` in that time."""
        deadline = time.monotonic() + seconds
        while not (self.has_ended or (until and re.search(until, self.output))):
            if not select.select([self._pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
                return False
            text = os.read(self._pipe, 2**16).decode(errors="replace")
            self.output, self.has_ended = self.output + text, not text
        return True

    def expect(self, until=None):
        if not self.watch(HANG_SECONDS, until):
            self.signal(signal.SIGKILL)
            raise AssertionError(f"the trainer hangs:\n{self.output}")

    def signal(self, number):
        os.kill(self.pid, number)  # until `status` has reaped it, the id is still this process's

    def limit_files(self, size):
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    def status(self):
        self.expect()
        os.close(self._pipe)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def disturb(trainer, run, chance, startup_seconds):
    """Ends a trainer in a random way. Returns whether its disk filled."""
    if chance.random() < 0.15:
        trainer.watch(chance.uniform(0, startup_seconds))
    else:
        trainer.expect(r"step \d+/|already finished")
        trainer.watch(chance.uniform(0, 0.5))
    fills, ending = chance.random() < 0.35, signal.SIGKILL
    if fills:
        # No room at all; room for the log but not for an array; or the end of the room in the middle of a line.
        log = run / "metrics.jsonl"
        near_the_end = (log.stat().st_size if log.exists() else 0) + chance.randrange(500)
        trainer.limit_files(chance.choice([0, chance.randrange(40_000), near_the_end]))
        trainer.watch(chance.uniform(0, 0.5))
        if chance.random() < 0.25:
            trainer.limit_files(resource.getrlimit(resource.RLIMIT_FSIZE)[0])
            trainer.watch(chance.uniform(0, 0.3))
        ending = chance.choice([signal.SIGKILL] * 6 + [signal.SIGTERM, None])
    if ending:
        trainer.signal(ending)
    return fills


def newest_whole_step(run, straight):
    """Checks that each checkpoint has all its files, and the arrays and the position of the uninterrupted run's."""
    steps = checkpoint_steps(run / "checkpoints")
    for step in steps:
        manifest = read_manifest(run / "checkpoints", step)
        assert manifest.rows_seen == 2 * step
        assert step not in straight or manifest.arrays == straight[step], f"step {step} of {run} differs"
    return max(steps, default=0)


def outcome(run):
    logs = [
        [json.loads(line) | {"tokens_per_second": 0} for line in (run / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "eval.jsonl")
    ]
    return logs, read_manifest(run / "checkpoints").arrays, Path(f"{run}-out/model.safetensors").read_bytes()


def main(kills, seed):
    chance, counts, began = random.Random(seed), collections.Counter(), time.monotonic()
    Path("text.txt").write_text(" ".join(str(chance.random()) for _ in range(300)))
    jax.config.update("jax_compilation_cache_dir", str(Path("compiled").absolute()))
    trainer = Trainer("straight", keep=STEPS)
    assert trainer.status() == 0, trainer.output
    expected, folder = outcome(Path("straight")), "straight/checkpoints"
    assert [record["step"] for record in expected[0][0]] == list(range(1, STEPS + 1))
    straight = {step: read_manifest(folder, step).arrays for step in checkpoint_steps(folder)}

    startup_seconds = 2.0
    while counts["kills"] < kills:
        run, keep, step, status = Path(f"run-{counts['runs']}"), 1 + counts["runs"] % 3, 0, None
        while status != 0 or "exported step" not in trainer.output:
            trainer, fills = Trainer(run, keep), False
            if counts["kills"] < kills:
                fills = disturb(trainer, run, chance, startup_seconds)
            status, output = trainer.status(), trainer.output
            if "Traceback" in output:
                print(output)
            assert status in (0, -signal.SIGKILL) or (fills and status in (1, -signal.SIGTERM)), (status, output)
            assert status != 1 or re.search(r"(?s)error: .*File too large", output), output
            if re.search(r"step \d+/", output):  # it got as far as training, so it has verified and loaded the arrays
                assert not step or f"resuming from step {step} " in output, output
                counts["resumes"] += step > 0
                startup_seconds = 0.9 * startup_seconds + 0.1 * (time.monotonic() - trainer.started)
            before, step = step, newest_whole_step(run, straight)
            assert step >= before, f"{run} fell back from step {before} to {step}:\n{output}"
            is_killed = status == -signal.SIGKILL
            counts["starts"] += 1
            counts["starts that printed a traceback"] += "Traceback" in output
            counts["kills"] += is_killed
            counts["kills with a save or a removal unfinished"] += is_killed and any(run.glob("*/*.incomplete"))
            counts["kills after the disk filled"] += is_killed and fills
            counts["starts in which a write failed"] += "File too large" in output
            counts["exits with an error for the full disk"] += status == 1
        assert outcome(run) == expected, f"{run} differs from the uninterrupted run"
        counts["runs"] += 1
        print(f"{run} equals the uninterrupted run; {counts['kills']} kills so far", flush=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(*(f"{count:5} {name}" for name, count in counts.items()), sep="\n")
    print(f"{time.monotonic() - began:.0f} s, and {used.ru_utime + used.ru_stime:.0f} s of CPU time")
    assert not counts["starts that printed a traceback"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="zerojax-kills-") as scratch:
        os.chdir(scratch)
        main(arguments.kills, arguments.seed)
