"""Makes a model's `num_parameters` count its quantised weights."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from gemmc.frontend.nn.linear import Linear


def count_quantized_weights(model: Any) -> None:
    """transformers counts only parameters and has no hook, so each model's method is replaced."""
    for each in model.modules():
        if isinstance(each, PreTrainedModel):
            # The copy shares the layers. A model that held itself would outlive a `del`.
            each.num_parameters = partial(_num_parameters, copy.copy(each))


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    dense: int = model.num_parameters(only_trainable, exclude_embeddings)
    shapes = (each.weight.shape for each in model.modules() if isinstance(each, Linear))
    return dense if only_trainable else dense + sum(map(math.prod, shapes))
