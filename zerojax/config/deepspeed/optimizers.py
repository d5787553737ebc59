"""Translates DeepSpeed's `optimizer` and `scheduler` blocks."""

from typing import Any, NamedTuple

from zerojax.config.deepspeed.document import UNSET, Document

_OPTIMIZER, _SCHEDULER = "optimizer.params.", "scheduler.params."
_NAMES = {"Adam": "adamw", "AdamW": "adamw", "Muon": "muon", "Lion": "lion", "Lamb": "lamb", "SGD": "sgd"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": _ADAM,
    "lion": _ADAM,
    "lamb": _ADAM | {"bias_correction": "step", "trust_ratio": (0.01, 10.0)},
    "sgd": {"lr": 1e-3, "coupled_decay": True},
    "muon": {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "muon.scale": "aspect", "muon.coefficients": "jordan"},
}
_SAME_NAME = {"sgd": ("weight_decay", "momentum", "nesterov"), "lion": ("weight_decay", "betas")}


class _Rate(NamedTuple):
    value: float
    key: str  # the DeepSpeed key that sets it, which is absent if the value is a default or from a native source


def translate_optimizer(document: Document) -> None:
    name = document.choice("optimizer.type", _NAMES)
    document.set("optimizer.type", "optimizer.name", name)
    document.defaults({f"optimizer.{key}": value for key, value in _DEFAULTS.get(name, {}).items()})
    given = [key for key in (*document.unread(), *document.auto) if key.startswith("optimizer.params")]
    if given and not (name or document.native("optimizer.name")):
        raise document.error(given[0], f"is for no optimizer; add optimizer.type, one of {', '.join(_NAMES)}")
    name = name or str(document.native("optimizer.name", "muon")).lower()
    for key in _SAME_NAME.get(name, ("weight_decay", "betas", "eps")):
        document.copy(_OPTIMIZER + key, f"optimizer.{key}")
    if name in ("adamw", "muon", "lamb"):
        corrected = "step" if name == "lamb" else "moments"
        key = _OPTIMIZER + "bias_correction"
        document.set(key, "optimizer.bias_correction", corrected if document.flag(key) else "none")
    if name in ("adamw", "muon"):
        is_adamw = str(document.get("optimizer.type")).lower() == "adamw"  # AdamW ignores adam_w_mode
        key = _OPTIMIZER + "adam_w_mode"
        document.set(key, "optimizer.coupled_decay", not (document.flag(key) or is_adamw))
        # torch_adam selects PyTorch's own optimizers, and its AdamW, unlike DeepSpeed's, decays by default.
        is_torch = name == "adamw" and document.flag(_OPTIMIZER + "torch_adam")
        if is_torch and (is_adamw or document.flag(key) is not False):
            document.defaults({"optimizer.weight_decay": 0.01})
    if name == "lamb":
        least, most = _OPTIMIZER + "min_coeff", _OPTIMIZER + "max_coeff"
        bounds = document.number(least, 0.01), document.number(most, 10.0)
        document.set(document.first_present(least, most), "optimizer.trust_ratio", bounds)
    if name == "muon":
        document.copy(_OPTIMIZER + "momentum", "optimizer.muon.momentum")
    _translate_rates(document, name)


def _translate_rates(document: Document, name: str) -> None:
    """Sets the peak learning rates. A scheduler's peak overrides the optimizer's; its other rates become factors."""
    base_lr = document.number(_OPTIMIZER + "lr", document.native("optimizer.lr"))
    base_lr = None if base_lr is None else document.as_number("optimizer.lr", base_lr)

    def rate(key: str, default: float) -> _Rate:
        key = document.first_present(_OPTIMIZER + key, _OPTIMIZER + "lr")
        return _Rate(document.number(key, default if base_lr is None else base_lr), key)

    if name == "muon":  # in the order of DeepSpeed's groups
        muon_lr = rate("muon_lr", 0.02 if "optimizer.type" in document else 3e-4)
        rates = {"optimizer.muon.lr": muon_lr, "optimizer.lr": rate("adam_lr", 3e-4)}
    else:
        rates = {"optimizer.lr": rate("lr", 1e-3)}
    reference = base_lr or next(iter(rates.values())).value

    schedule = document.choice("scheduler.type", _SCHEDULES)
    if schedule in ("constant", "linear"):
        rates, reference = _apply_scheduler_peak(document, rates, reference, schedule)
    if schedule:
        _translate_schedule(document, schedule, [rate.value for rate in rates.values()], reference)
    is_shared = len({rate.value for rate in rates.values()}) == 1  # then a later optimizer.lr changes both
    for native_key, (value, key) in rates.items():
        if native_key == "optimizer.lr" or not is_shared:
            document.set(key, native_key, value)
            document.defaults({native_key: value} if "optimizer.type" in document or schedule == "linear" else {})
        elif key != _OPTIMIZER + "lr":
            document.set(key, native_key, UNSET)


def _apply_scheduler_peak(
    document: Document, rates: dict[str, _Rate], reference: float, schedule: str
) -> tuple[dict[str, _Rate], float]:
    key = _SCHEDULER + "warmup_max_lr"
    peak = document.get(key)
    if isinstance(peak, list | tuple):
        peaks = _rate_per_group(document, key, len(rates))
        return {name: _Rate(value, key) for name, value in zip(rates, peaks, strict=True)}, peaks[0]
    is_overridden = key in document and document.priority(_OPTIMIZER + "lr") > document.priority(key)
    takes_default = schedule == "linear" and key not in document.auto
    if takes_default and peak is None and (_OPTIMIZER + "lr" in document or document.native("optimizer.lr") is None):
        peak = 0.001
    if peak is None or is_overridden:
        return rates, reference
    peak = document.as_number(key, peak)
    scaled = {name: peak * (rate.value / reference if reference else 1) for name, rate in rates.items()}
    return {name: _Rate(scaled[name], key if key in document else rate.key) for name, rate in rates.items()}, peak


def _translate_schedule(document: Document, name: str, peaks: list[float], reference: float) -> None:
    """DeepSpeed advances its scheduler after each update, so the native schedule is delayed by one step."""
    shape = {"name": name, "delay_steps": 1, "delay_scale": 0.0 if name == "cosine" else None}
    for key, value in (shape | {"decay_offset": int(name == "cosine")}).items():
        document.set("scheduler.type", f"schedule.{key}", value)
    document.defaults({"schedule.warmup_steps": 1000, "schedule.warmup_shape": "log"})
    steps = _SCHEDULER + "warmup_num_steps"
    document.set(steps, "schedule.warmup_steps", max(2, document.number(steps, 0)))
    document.copy(_SCHEDULER + "warmup_type", "schedule.warmup_shape")
    document.copy(_SCHEDULER + "total_num_steps", "schedule.total_steps")
    if name == "cosine":
        document.defaults({"schedule.final_scale": 1e-4})
        document.copy(_SCHEDULER + "warmup_min_ratio", "schedule.start_scale")
        document.copy(_SCHEDULER + "cos_min_ratio", "schedule.final_scale")
    elif (key := _SCHEDULER + "warmup_min_lr") in document:
        if isinstance(document.get(key), list | tuple):
            lowest = _rate_per_group(document, key, len(peaks))
        else:
            lowest, peaks = [document.number(key)], [reference]
        scales = [rate / peak if peak else 0.0 for rate, peak in zip(lowest, peaks, strict=True)]
        if max(scales) - min(scales) > 1e-9:
            raise document.error(key, "the groups share one schedule, so give each the same share of its largest rate")
        document.set(key, "schedule.start_scale", scales[0])
        if name == "linear":
            document.set(key, "schedule.final_scale", scales[0])


def _rate_per_group(document: Document, key: str, groups: int) -> list[float]:
    values = document.get(key)
    if len(values) != groups:
        raise document.error(key, f"has {len(values)} rates for {groups} groups; give one, and use optimizer.rules")
    return [document.as_number(key, value) for value in values]
