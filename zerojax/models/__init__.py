"""The built-in Llama-family decoder."""

from zerojax.models.llama import Llama, language_model_loss

__all__ = ["Llama", "language_model_loss"]
