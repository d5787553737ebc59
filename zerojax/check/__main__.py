import argparse
import contextlib
import dataclasses
import functools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TextIO

import jax

from zerojax.check.collectives import collective_checks
from zerojax.check.kernels import kernel_checks
from zerojax.check.results import Result, as_json, as_text, describe_machine
from zerojax.check.training import TrainingChecks
from zerojax.errors import ZerojaxError, format_list
from zerojax.runtime.commands import run_command
from zerojax.runtime.hosts import Hosts
from zerojax.train import cluster


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m zerojax.check",
        description="Tries each kernel, the collectives, a small Llama, offload and a checkpoint on these devices, and "
        "prints what is right, wrong or unavailable. On several hosts, start it on each. CPUs interpret the TPU's "
        "kernels. The exit status is 1 if anything is wrong.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--dir", help="a folder that all hosts share, for a checkpoint that is removed again")
    cluster.add_flags(parser)
    arguments = parser.parse_args(argv)

    def command() -> None:
        try:
            with _output_alone() as output:
                cluster.join(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.timeout)
                _check(arguments, output)
        except (ZerojaxError, OSError) as error:
            if jax.distributed.is_initialized():
                cluster.fail(str(error))
            raise

    return run_command(command)


def _check(arguments: argparse.Namespace, output: TextIO) -> None:
    start, hosts, machine = time.perf_counter(), Hosts.of(seconds=2 * arguments.timeout), describe_machine()
    checks = kernel_checks() | collective_checks() | TrainingChecks(arguments.dir, arguments.timeout).checks()
    results: dict[str, Result] = {}

    def report() -> None:
        facts = machine, results, time.perf_counter() - start
        if hosts.is_leader:
            print(json.dumps(as_json(*facts), indent=2) if arguments.json else as_text(*facts), file=output, flush=True)

    def give_up(name: str) -> None:
        """Nothing can interrupt a device that waits in a collective, so the process ends from another thread."""
        results[name] = Result("wrong", f"it did not end within --timeout, {arguments.timeout:g} s")
        report()
        cluster.fail(f"{name}: {results[name].detail}, so the later checks did not run")

    for name, check in checks.items():
        if hosts.is_leader and sys.stderr.isatty():
            print(f"checking {name}", file=sys.stderr)
        with cluster.time_limit(arguments.timeout, functools.partial(give_up, name)):
            results[name] = _on_all_hosts(hosts, name, check)
    report()
    if wrong := [name for name, result in results.items() if result.status == "wrong"]:
        raise ZerojaxError(f"wrong on these devices: {format_list(wrong)}; please report it with all of this output")


def _on_all_hosts(hosts: Hosts, name: str, check: Callable[[], Result]) -> Result:
    """The first wrong result of any process, or else the first process's."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the table has what a kernel's warning would say
            result = check()
    except Exception as error:
        result = Result("wrong", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    results = {process: Result(**x) for process, x in hosts.exchange(f"check {name}", vars(result)).items()}
    for process, result in results.items():
        if result.status == "wrong" and len(results) > 1:
            return dataclasses.replace(result, detail=f"process {process}: {result.detail}")
    return results[hosts.processes[0]]


@contextlib.contextmanager
def _output_alone() -> Iterator[TextIO]:
    """Gives the standard output, and meanwhile sends what Gloo and NCCL print there to the standard error."""
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as output:
        os.dup2(2, 1)
        try:
            yield output
        finally:
            os.dup2(output.fileno(), 1)


if __name__ == "__main__":
    sys.exit(main())
