"""The models that `bench.models` times, from `transformers`, with random weights in bf16."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

# Takes what compiles a module, and gives a step that returns the tensors to check.
Step = Callable[[], list[Any]]
Stepper = Callable[[Callable[[Any], Any]], Step]

_SEQUENCES, _TOKENS = 16, 512


def llama_mlp(tokens: int, *, training: bool = False) -> Stepper:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    model = LlamaMLP(LlamaConfig(hidden_size=4096, intermediate_size=14336)).bfloat16()
    x, gradient = (torch.randn(tokens, model.hidden_size, dtype=torch.bfloat16) for _ in range(2))
    if not training:
        return lambda compile: partial(_forward, compile(model), x)
    leaves = [x.requires_grad_(), *model.parameters()]

    def train(forward: Any) -> list[Any]:
        return list(torch.autograd.grad(forward(x), leaves, gradient))

    return lambda compile: partial(train, compile(model))


def transformer(name: str) -> Stepper:
    """The default configurations are GPT-2's smallest size and BERT-base."""
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(use_cache=False)).bfloat16().eval()
    tokens = torch.randint(model.config.vocab_size, (_SEQUENCES, _TOKENS))
    return lambda compile: partial(_forward, compile(model), tokens)


def _forward(model: Any, x: Any) -> list[Any]:
    with torch.no_grad():
        result = model(x)
    return [result if isinstance(result, torch.Tensor) else result[0]]


ROWS: dict[str, Callable[[], Stepper]] = {
    "mlp-16": partial(llama_mlp, 16),
    "mlp-4096": partial(llama_mlp, 4096),
    "gpt2": partial(transformer, "GPT2Model"),
    "bert": partial(transformer, "BertModel"),
    "mlp-training": partial(llama_mlp, 4096, training=True),
}
