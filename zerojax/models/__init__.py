"""The built-in decoder, and Hugging Face's models in it."""

from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.kernels.tiles import in_tiles
from zerojax.models.engine_export import save_pretrained
from zerojax.models.experts import MixtureOfExperts
from zerojax.models.foreign import from_torch
from zerojax.models.llama import Llama, language_model_loss
from zerojax.models.pretrained import load_pretrained, resolve
from zerojax.models.routing import Routing
from zerojax.models.sampler import generate

__all__ = [
    "Llama",
    "MixtureOfExperts",
    "Routing",
    "cross_entropy",
    "from_torch",
    "generate",
    "in_tiles",
    "language_model_loss",
    "load_pretrained",
    "resolve",
    "save_pretrained",
]
