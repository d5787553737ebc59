"""The ways into `zerojax.pytorch`, which import it only when they are called."""

from typing import TYPE_CHECKING, Any

from flax import nnx

from zerojax.config.schema import ModelConfig

if TYPE_CHECKING:
    from zerojax.pytorch.pretrained import Pretrained


def pretrained(config: ModelConfig | str) -> "Pretrained":
    """A model of a family that is not built in."""
    from zerojax.pytorch.pretrained import open_pretrained

    return open_pretrained(config if isinstance(config, str) else str(config.pretrained))


def from_torch(module: Any, *, seed: int = 0) -> nnx.Module:
    """A copy of a PyTorch module that `initialize` takes. It needs the extra `transformers`.

    Call it as you would the module, with arrays in place of tensors. Its `state_dict()` gives the weights back.

    Args:
        module: a `torch.nn.Module`. If that is in evaluation mode, so is the copy.
        seed: of its dropout.
    """
    from zerojax.pytorch import module as translation

    return translation.from_torch(module, seed)
