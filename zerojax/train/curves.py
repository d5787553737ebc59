"""The run's picture of its losses."""

from pathlib import Path

from zerojax.train.metrics_log import MetricsLog


def draw_losses(training: MetricsLog, held_out: MetricsLog, path: Path) -> None:
    from matplotlib.figure import Figure  # takes a second to import; and without pyplot, needs no screen

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for log, label, style in ((training, "training", "-"), (held_out, "held out", "o-")):
        if points := [(record["step"], record["loss"]) for record in log.records() if record["loss"] is not None]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.2, markersize=4)
            axes.legend()
    axes.set(xlabel="step", ylabel="loss")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    draft = path.with_name(f".{path.name}")
    figure.savefig(draft, dpi=120)
    draft.replace(path)
