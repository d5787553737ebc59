"""The `optimizer` and `scheduler` blocks."""

from typing import Any, NamedTuple

from zerojax.config.deepspeed.document import UNSET, Document

_O, _S = "optimizer.params.", "scheduler.params."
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
    key: str  # that it is written at; one that is absent if it is a default or a native source's


def translate_optimizer(document: Document) -> None:
    name = document.choice("optimizer.type", _NAMES)
    document.set("optimizer.type", "optimizer.name", name)
    document.defaults({f"optimizer.{key}": value for key, value in _DEFAULTS.get(name, {}).items()})
    name = name or str(document.native("optimizer.name", "muon")).lower()
    for key in _SAME_NAME.get(name, ("weight_decay", "betas", "eps")):
        document.copy(_O + key, f"optimizer.{key}")
    if name in ("adamw", "muon", "lamb"):
        corrected = "step" if name == "lamb" else "moments"
        key = _O + "bias_correction"
        document.set(key, "optimizer.bias_correction", corrected if document.flag(key) else "none")
    if name in ("adamw", "muon"):
        is_adamw = str(document.get("optimizer.type")).lower() == "adamw"  # which decouples whatever the mode says
        key = _O + "adam_w_mode"
        document.set(key, "optimizer.coupled_decay", not (document.flag(key) or is_adamw))
        # torch_adam selects PyTorch's own optimizers, and its AdamW, unlike DeepSpeed's, decays by default.
        if name == "adamw" and document.flag(_O + "torch_adam") and (is_adamw or document.flag(key) is not False):
            document.defaults({"optimizer.weight_decay": 0.01})
    if name == "lamb":
        bounds = document.number(_O + "min_coeff", 0.01), document.number(_O + "max_coeff", 10.0)
        document.set(document.first(_O + "min_coeff", _O + "max_coeff"), "optimizer.trust_ratio", bounds)
    if name == "muon":
        document.copy(_O + "momentum", "optimizer.muon.momentum")
    _translate_rates(document, name)


def _translate_rates(document: Document, name: str) -> None:
    """A scheduler's largest rate replaces the optimizer's, and its other rates become factors on that."""
    general = document.number(_O + "lr", document.native("optimizer.lr"))
    general = None if general is None else document.as_number("optimizer.lr", general)

    def rate(key: str, default: float) -> _Rate:
        key = document.first(_O + key, _O + "lr")
        return _Rate(document.number(key, default if general is None else general), key)

    if name == "muon":  # in the order of DeepSpeed's groups
        is_written = "optimizer.type" in document
        rates = {
            "optimizer.muon.lr": rate("muon_lr", 0.02 if is_written else 3e-4),
            "optimizer.lr": rate("adam_lr", 3e-4),
        }
    else:
        rates = {"optimizer.lr": rate("lr", 1e-3)}
    reference = general or next(iter(rates.values())).value

    schedule = document.choice("scheduler.type", _SCHEDULES)
    if schedule in ("constant", "linear"):
        rates, reference = _with_peak(document, rates, reference, schedule)
    if schedule:
        _translate_schedule(document, schedule, [rate.value for rate in rates.values()], reference)
    is_shared = len({rate.value for rate in rates.values()}) == 1  # a later optimizer.lr then moves both
    for native_key, (value, key) in rates.items():
        if native_key == "optimizer.lr" or not is_shared:
            document.set(key, native_key, value)
            document.defaults({native_key: value} if "optimizer.type" in document or schedule == "linear" else {})
        elif key != _O + "lr":
            document.set(key, native_key, UNSET)


def _with_peak(
    document: Document, rates: dict[str, _Rate], reference: float, schedule: str
) -> tuple[dict[str, _Rate], float]:
    key = _S + "warmup_max_lr"
    peak = document.get(key)
    if isinstance(peak, list | tuple):
        peaks = _one_each(document, key, len(rates))
        return {name: _Rate(value, key) for name, value in zip(rates, peaks, strict=True)}, peaks[0]
    is_overridden = key in document and document.rank(_O + "lr") > document.rank(key)
    takes_default = schedule == "linear" and key not in document.auto
    if takes_default and peak is None and (_O + "lr" in document or document.native("optimizer.lr") is None):
        peak = 0.001
    if peak is None or is_overridden:
        return rates, reference
    peak = document.as_number(key, peak)
    scaled = {name: peak * (rate.value / reference if reference else 1) for name, rate in rates.items()}
    return {name: _Rate(scaled[name], key if key in document else rate.key) for name, rate in rates.items()}, peak


def _translate_schedule(document: Document, name: str, peaks: list[float], reference: float) -> None:
    """DeepSpeed moves a schedule on after the update, and so runs one step behind."""
    shape = {"name": name, "delay_steps": 1, "delay_scale": 0.0 if name == "cosine" else None}
    for key, value in (shape | {"decay_offset": int(name == "cosine")}).items():
        document.set("scheduler.type", f"schedule.{key}", value)
    document.defaults({"schedule.warmup_steps": 1000, "schedule.warmup_shape": "log"})
    steps = _S + "warmup_num_steps"
    document.set(steps, "schedule.warmup_steps", max(2, document.number(steps, 0)))
    document.copy(_S + "warmup_type", "schedule.warmup_shape")
    document.copy(_S + "total_num_steps", "schedule.total_steps")
    if name == "cosine":
        document.defaults({"schedule.final_scale": 1e-4})
        document.copy(_S + "warmup_min_ratio", "schedule.start_scale")
        document.copy(_S + "cos_min_ratio", "schedule.final_scale")
    elif (key := _S + "warmup_min_lr") in document:
        is_list = isinstance(document.get(key), list | tuple)
        pairs = (
            zip(_one_each(document, key, len(peaks)), peaks, strict=True)
            if is_list
            else [(document.number(key), reference)]
        )
        scales = [lowest / peak if peak else 0.0 for lowest, peak in pairs]
        if max(scales) - min(scales) > 1e-9:
            raise document.error(key, "the groups share one schedule, so give each the same share of its largest rate")
        document.set(key, "schedule.start_scale", scales[0])
        if name == "linear":
            document.set(key, "schedule.final_scale", scales[0])


def _one_each(document: Document, key: str, groups: int) -> list[float]:
    values = document.get(key)
    if len(values) != groups:
        raise document.error(key, f"has {len(values)} rates for {groups} groups; give one, and use optimizer.rules")
    return [document.as_number(key, value) for value in values]
