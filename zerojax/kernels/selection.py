"""Decides whether a step may use a kernel: `compiler.kernels` has to allow it, and it has to pass its trial.

A kernel's dispatch asks `permits` while the step is traced, which is when the shapes are known and before the kernel
itself is traced. The answer never changes afterwards, so it is safe in JAX's caches.
"""

import concurrent.futures
import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from zerojax.errors import ConfigError
from zerojax.kernels.trials import Trial, run_trial
from zerojax.runtime.hosts import Hosts
from zerojax.sharding.mesh import platform_of

_PATIENCE = 1800  # seconds by which one host may reach its first step later than another


class KernelSelection:
    """The kernels of one engine, or of all the code that runs outside any.

    With a `mesh`, trials run on its devices and its processes agree on each verdict. Without one, each process tries
    its first device and decides alone, since no other need make the same call.

    Args:
        mode: `auto`, `xla` or `interpret`, as in `compiler.kernels`.
        options: those that the step is compiled with.
    """

    def __init__(
        self, mode: str = "auto", mesh: Mesh | AbstractMesh | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        if mode == "interpret" and mesh is not None and (platform := platform_of(mesh)) != "cpu":
            raise ConfigError(
                f"compiler.kernels interpret runs the TPU's kernels on CPUs, and the devices are {platform.upper()}s; "
                "set it to auto, or set JAX_PLATFORMS=cpu"
            )
        self.mode, self._mesh, self._options = mode, mesh, options
        self._faults: dict[Trial, str | None] = {}
        self.notes: dict[str, None] = {}
        self._has_traced_a_step = self._has_run_a_trial = False

    def in_force(self) -> contextlib.AbstractContextManager[Any]:
        """Applies to whatever is traced inside, also to a jitted function that was traced for another selection."""
        return _in_force(self)

    def permits(self, trial: Trial, mesh: Mesh | AbstractMesh) -> bool:
        """Whether to use the trial's kernel on `mesh`. Devices that only a compiler knows get it untried."""
        if self.mode == "xla" and trial.is_hand_written:
            return False
        if trial not in self._faults:
            devices = self._devices(mesh)
            self._faults[trial] = self._first_fault(trial, devices) if devices else None
            self._has_run_a_trial |= bool(devices)
        return self._faults[trial] is None

    def finish_step(self) -> None:
        self._has_traced_a_step = True

    def describe(self) -> list[str]:
        """The lines for a summary."""
        used = dict.fromkeys(trial.name for trial, fault in self._faults.items() if fault is None)
        failed = {trial.name: _rejection(trial, fault) for trial, fault in reversed(self._faults.items()) if fault}
        if used:
            how = ", interpreted" if self.mode == "interpret" else ""
            proof = "; each agreed with the plain path on these devices" if self._has_run_a_trial else ""
            first = f"{', '.join(used)}{how}{proof}"
        elif self.mode == "xla":
            first = "none that is hand-written, since compiler.kernels is xla"
        elif self._has_traced_a_step:
            first = "none"
        else:
            first = f"the first step chooses them and tries each against the plain path (compiler.kernels {self.mode})"
        return [f"kernels: {line}" for line in (first, *failed.values(), *self.notes)]

    def _devices(self, mesh: Mesh | AbstractMesh) -> list[jax.Device]:
        """Those of this process on which to run a trial for `mesh`."""
        if self._mesh is None:
            kind, first = mesh.abstract_mesh.abstract_device, jax.local_devices()[0]
            return [first] if kind is None or kind.device_kind == first.device_kind else []
        if not isinstance(self._mesh, Mesh):
            return []
        present = {*jax.local_devices(), *(self._mesh.local_devices if platform_of(self._mesh) == "cpu" else ())}
        local = [device for device in self._mesh.devices.flat if device in present]
        return local[:1] if platform_of(self._mesh) == "cpu" else local  # virtual devices are all one processor

    def _first_fault(self, trial: Trial, devices: list[jax.Device]) -> str | None:
        # A new thread escapes the trace and the mesh that the caller is in.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            fault = pool.submit(run_trial, trial, devices, self._options).result().fault
        if isinstance(self._mesh, Mesh):
            faults = Hosts.of(self._mesh).exchange(f"try {trial.name} before the step", fault, _PATIENCE)
            fault = next(iter(faults.values()), None)
        if fault and not any(other.name == trial.name and known for other, known in self._faults.items()):
            warnings.warn(
                f"{_rejection(trial, fault)}. Please report what python -m zerojax.check prints", stacklevel=1
            )
        return fault


_in_force = jax.make_user_context(KernelSelection())
_NONE = KernelSelection("xla")

stand_in = jax.make_user_context(None)
"""While `zerojax.plan` counts a loss's work, simpler code with the same arithmetic takes the place of the kernels.

Its `value` is then the function for attention, and grouped products use `ragged_dot`.
"""


def without_kernels() -> contextlib.AbstractContextManager[Any]:
    """For code that is not worth a trial, such as a builder that runs its model once to find the shapes."""
    return _NONE.in_force()


def permits(trial: Trial, mesh: Mesh | AbstractMesh | None = None) -> bool:
    """Whether the code that is being traced may use the trial's kernel, by default on the current mesh."""
    return _in_force.value.permits(trial, jax.sharding.get_abstract_mesh() if mesh is None else mesh)


def note(text: str) -> None:
    """Tells the summary why a part of the step has no kernel."""
    if _in_force.value.mode != "xla":
        _in_force.value.notes[text] = None


def kernel_platform(mesh: Mesh | AbstractMesh | None = None) -> str:
    """The platform whose kernels apply. It is `tpu` on CPUs that interpret those."""
    if is_interpreted():
        return "tpu"
    return platform_of(jax.sharding.get_abstract_mesh() if mesh is None else mesh)


def is_interpreted() -> bool:
    """Whether the TPU's kernels run in Pallas's interpreter."""
    return _in_force.value.mode == "interpret"


def _rejection(trial: Trial, fault: str) -> str:
    return f"{trial.name} is turned off, since {fault}. The plain path takes its place, {trial.cost}"
