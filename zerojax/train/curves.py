"""The run's picture of its losses."""

import array
from pathlib import Path

import numpy as np

from zerojax.train.metrics_log import MetricsLog

_BINS = 2000  # more than the picture has columns of pixels


class LossPlot:
    """Each drawing reads only the lines that are new, so a long run's takes no longer than a short one's."""

    def __init__(self, training: MetricsLog, held_out: MetricsLog, path: Path) -> None:
        self._curves = {("training", "-"): _Curve(training), ("held out", "o-"): _Curve(held_out)}
        self._path = path

    def draw(self) -> None:
        from matplotlib.figure import Figure  # takes a second to import; and without pyplot, needs no screen

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for (label, style), curve in self._curves.items():
            if len(points := outline(curve.points())):
                axes.plot(*points.T, style, label=label, linewidth=1.2, markersize=4)
                axes.legend()
        axes.set(xlabel="step", ylabel="loss")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        draft = self._path.with_name(f".{self._path.name}")
        try:
            figure.savefig(draft, dpi=120)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


def outline(points: np.ndarray) -> np.ndarray:
    """Of many `(step, loss)` rows, the lowest and the highest of each stretch, so that no spike is lost."""
    if len(points) <= 2 * _BINS:
        return points
    stretches = np.array_split(points, _BINS)
    return np.concatenate([part[sorted({part[:, 1].argmin(), part[:, 1].argmax()})] for part in stretches])


class _Curve:
    def __init__(self, log: MetricsLog) -> None:
        self._log, self._offset, self._numbers = log, 0, array.array("d")

    def points(self) -> np.ndarray:
        for record, end in self._log.lines(self._offset):
            self._offset = end
            if record.get("loss") is not None:
                self._numbers.extend((record["step"], record["loss"]))
        return np.array(self._numbers).reshape(-1, 2)
