"""What a manifest says of adapters and quantised weights, and a checkpoint's parameters as an export reads them."""

import dataclasses
from collections.abc import Mapping

from zerojax.checkpoint.arrays import AVERAGE
from zerojax.checkpoint.manifest import STATE, WEIGHTS, AdapterRecord, Manifest, QuantisedRecord
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config.schema import LoraConfig
from zerojax.errors import ConfigError
from zerojax.params.additions import Adapter, factor_paths, reference_path
from zerojax.params.quantised import Quantised
from zerojax.params.spec import FROZEN, Matrix
from zerojax.params.weights import Weights


def adapter_records(adapters: Mapping[str, Adapter]) -> dict[str, AdapterRecord]:
    return {path: AdapterRecord(**x.matrix._asdict(), rank=x.rank, scale=x.scale) for path, x in adapters.items()}


def from_records(records: Mapping[str, AdapterRecord]) -> dict[str, Adapter]:
    return {path: Adapter(Matrix(x.in_dims, x.out_dims), x.rank, x.scale) for path, x in records.items()}


def saved_adapters(manifest: Manifest) -> dict[str, Adapter]:
    """In format version 1, only the built-in models have adapters, and the config has their scale."""
    if manifest.adapters is not None or not (given := manifest.config.get("model", {}).get("lora")):
        return from_records(manifest.adapters or {})
    lora, saved = LoraConfig.model_validate(given), manifest.arrays[WEIGHTS]
    ranks = {path: len(record.shape) for path, record in saved.items() if factor_paths(path)[0] in saved}
    return {path: Adapter(Matrix((n - 2,), (n - 1,)), lora.rank, lora.scale) for path, n in ranks.items()}


def quantised_records(forms: Mapping[str, Quantised]) -> dict[str, QuantisedRecord]:
    return {path: QuantisedRecord(**dataclasses.asdict(form)) for path, form in forms.items()}


def saved_forms(manifest: Manifest) -> dict[str, Quantised]:
    return {path: Quantised(**dict(record)) for path, record in manifest.quantised.items()}


def logical_shapes(manifest: Manifest) -> dict[str, tuple[int, ...]]:
    forms, records = saved_forms(manifest), manifest.arrays[WEIGHTS]
    return {path: forms[path].logical_shape(x.shape) if path in forms else x.shape for path, x in records.items()}


def saved_weights(reader: CheckpointReader, *, ema: bool = False) -> Weights:
    manifest = reader.manifest
    averaged = {path for path in manifest.training if ema and AVERAGE + path in manifest.arrays[STATE]}
    if ema and not averaged:
        raise ConfigError(f"{reader.folder} has no moving average, since its run had no ema.decay; leave out --ema")
    references = set(map(reference_path, manifest.references))
    return Weights(
        {path: shape for path, shape in logical_shapes(manifest).items() if path not in references},
        lambda path: reader.read_whole(*((STATE, AVERAGE + path) if path in averaged else (WEIGHTS, path))),
        {path for path, how in manifest.training.items() if how.group != FROZEN},
        saved_adapters(manifest),
        saved_forms(manifest),
    )
