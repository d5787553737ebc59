"""The built-in decoder, and Hugging Face's models in it."""

from zerojax.models.llama import Llama, language_model_loss
from zerojax.models.pretrained import load_pretrained, resolve
from zerojax.models.sampling import generate
from zerojax.models.saving import save_pretrained

__all__ = ["Llama", "generate", "language_model_loss", "load_pretrained", "resolve", "save_pretrained"]
