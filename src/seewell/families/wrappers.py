"""For a model that is someone else's: inside their wrappers, and in their training mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from seewell.errors import OptionError


def model_in(network: nn.Module, *kept: type[nn.Module]) -> Any:
    """The outermost transformers model with a head, or a wrapper around it of a class to keep."""
    for module in network.modules():
        has_head = isinstance(module, PreTrainedModel) and module.get_output_embeddings()
        if has_head or isinstance(module, kept):
            return module
    raise OptionError(f"{type(network).__name__} holds no transformers model with a head.")


@contextmanager
def modes_restored(network: nn.Module) -> Iterator[None]:
    """`network.train()` would not do: some modules may have been in eval mode before."""
    modes = {module: module.training for module in network.modules()}
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
