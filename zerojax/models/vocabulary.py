"""Grows a pretrained model's embedding and head, for tokens that were added to its vocabulary."""

import dataclasses
import functools

import numpy as np

from zerojax.config import Config
from zerojax.errors import ConfigError
from zerojax.models.conventions import read_pretrained
from zerojax.models.tensor_names import EMBEDDING, HEAD
from zerojax.models.weight_files import StoredTensor
from zerojax.optim.groups import update_spec
from zerojax.params.spec import ParamInfo

_NOISE = 0.01  # as a share of the old rows' standard deviation


@dataclasses.dataclass
class GrownTensor:
    """A stored [vocabulary, width] tensor that reads as if it had the larger `shape`.

    The new rows lie near the mean of the old. A new token's logit is then about the mean logit, so the model's
    predictions hardly change.
    """

    stored: StoredTensor
    shape: tuple[int, int]
    seed: int

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        (rows, columns), old = index, self.stored.shape[0]
        parts = [self.stored.read((slice(rows.start, min(rows.stop, old)), columns))] if rows.start < old else []
        if rows.stop > old:
            parts.append(self._new_rows[max(rows.start - old, 0) : rows.stop - old, columns])
        return np.concatenate([np.asarray(part, np.float32) for part in parts])

    @functools.cached_property
    def _new_rows(self) -> np.ndarray:
        """Every process that needs some computes them all, so they do not depend on the layout."""
        old, width = self.stored.shape
        sums = [(block.sum(0, np.float64), np.square(block).sum(0, np.float64)) for block in self.stored.blocks()]
        mean, mean_square = np.sum(sums, axis=0) / old
        noise = np.random.default_rng(self.seed).standard_normal((self.shape[0] - old, width), np.float32)
        return np.asarray(mean + _NOISE * np.sqrt(np.maximum(mean_square - mean**2, 0)) * noise, np.float32)


def check_new_rows_train(config: Config) -> None:
    """Raises if the vocabulary of `config`, which `resolve` has completed, grows by rows that nothing trains."""
    if (model := config.model).is_translated:
        return
    shapes = {EMBEDDING: (model.vocab_size, model.width)}
    shapes |= {} if model.tie_embeddings else {HEAD: (model.width, model.vocab_size)}
    parameters = (ParamInfo((path,), shape, (None, None), "no matrix") for path, shape in shapes.items())
    frozen = [p.paths[0] for p in parameters if not update_spec(p, config.optimizer, custom=True).trainable]
    if frozen and model.pretrained and (old := read_pretrained(model)["vocab_size"]) < model.vocab_size:
        key = "model.lora.also_train" if model.lora else "the 'except' of the optimizer.rules that freeze them"
        raise ConfigError(
            f"the vocabulary grows from {old} to {model.vocab_size} tokens, but the new rows of {' and '.join(frozen)} "
            f"are frozen and would not train; add [{', '.join(frozen)}] to {key}"
        )
