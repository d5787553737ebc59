"""`python -m zerojax.export`: writes a run's model as a Hugging Face folder."""

from zerojax.export.run import export

__all__ = ["export"]
