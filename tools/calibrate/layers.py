"""The weights' shapes in public models, which the cost model is fitted and scored on."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import NamedTuple


class Layer(NamedTuple):
    """A weight of `n` by `k`, or one for each of so many `experts`."""

    n: int
    k: int
    experts: int = 1

    @property
    def is_held_out(self) -> bool:
        """One layer in five is never fitted to, in any type or orientation."""
        return zlib.crc32(str(sorted((self.n, self.k))).encode()) % 5 == 0


# The hidden size, the MLP's, that of all queries, that of all keys, and the vocabulary's.
_DECODERS = {
    "DeepSeek-V3's dense layers": (7168, 18432, 16384, 576, 129280),
    "Gemma-2-2B": (2304, 9216, 2048, 1024, 256000),
    "Gemma-2-9B": (3584, 14336, 4096, 2048, 256000),
    "Gemma-3-1B": (1152, 6912, 1024, 256, 262144),
    "Gemma-3-12B": (3840, 15360, 4096, 2048, 262208),
    "Gemma-3-27B": (5376, 21504, 4096, 2048, 262208),
    "GLM-4-9B": (4096, 13696, 4096, 256, 151552),
    "Llama-2-7B": (4096, 11008, 4096, 4096, 32000),
    "Llama-2-13B": (5120, 13824, 5120, 5120, 32000),
    "Llama-3-8B": (4096, 14336, 4096, 1024, 128256),
    "Llama-3-70B": (8192, 28672, 8192, 1024, 128256),
    "Llama-3.1-405B": (16384, 53248, 16384, 1024, 128256),
    "Llama-3.2-1B": (2048, 8192, 2048, 512, 128256),
    "Llama-3.2-3B": (3072, 8192, 3072, 1024, 128256),
    "Mistral-Large-2": (12288, 28672, 12288, 1024, 32768),
    "Mistral-Nemo": (5120, 14336, 4096, 1024, 131072),
    "Mistral-Small-24B": (5120, 32768, 4096, 1024, 131072),
    "Phi-3-mini": (3072, 8192, 3072, 3072, 32064),
    "Phi-4": (5120, 17920, 5120, 1280, 100352),
    "Qwen2.5-0.5B": (896, 4864, 896, 128, 151936),
    "Qwen2.5-1.5B": (1536, 8960, 1536, 256, 151936),
    "Qwen2.5-3B": (2048, 11008, 2048, 256, 151936),
    "Qwen2.5-7B": (3584, 18944, 3584, 512, 152064),
    "Qwen2.5-32B": (5120, 27648, 5120, 1024, 152064),
    "Qwen2.5-72B": (8192, 29568, 8192, 1024, 152064),
    "Qwen3-0.6B": (1024, 3072, 2048, 1024, 151936),
    "Qwen3-4B": (2560, 9728, 4096, 1024, 151936),
    "Qwen3-8B": (4096, 12288, 4096, 1024, 151936),
    "Qwen3-14B": (5120, 17408, 5120, 1024, 151936),
    "Qwen3-32B": (5120, 25600, 8192, 1024, 151936),
    "SmolLM2-135M": (576, 1536, 576, 192, 49152),
    "SmolLM2-360M": (960, 2560, 960, 320, 49152),
    "TinyLlama": (2048, 5632, 2048, 256, 32000),
}
# Those whose MLP has no gate: the hidden size and the MLP's.
_UNGATED = {
    "BERT-base": (768, 3072),
    "BERT-large": (1024, 4096),
    "Falcon-7B": (4544, 18176),
    "FLUX.1": (3072, 12288),
    "GPT-2-XL": (1600, 6400),
    "GPT-NeoX-20B": (6144, 24576),
    "MiniLM": (384, 1536),
    "Phi-2": (2560, 10240),
    "SigLIP-400M": (1152, 4304),
    "ViT-g": (1408, 6144),
    "Whisper-large": (1280, 5120),
}
# The hidden size, an expert's, and the experts on one GPU.
_MIXTURES = {
    "DeepSeek-V2-Lite": (2048, 1408, 64),
    "DeepSeek-V3": (7168, 2048, 16),
    "GLM-4.5-Air": (4096, 1408, 32),
    "gpt-oss-20b": (2880, 2880, 32),
    "Granite-3-MoE": (1536, 512, 40),
    "Llama-4-Scout": (5120, 8192, 4),
    "Mixtral-8x7B on two GPUs": (4096, 7168, 8),
    "OLMoE": (2048, 1024, 64),
    "Phi-3.5-MoE": (4096, 6400, 8),
    "Qwen1.5-MoE": (2048, 1408, 60),
    "Qwen3-30B-A3B": (2048, 768, 128),
    "Qwen3-235B-A22B": (4096, 1536, 32),
}
# A model this wide is also split over several GPUs.
_SHARDED_WIDTH = 4096
# So that a weight fits a small card beside its activations.
_MOST_ELEMENTS = 2**29


def _dense() -> Iterator[Layer]:
    for hidden, mlp, queries, keys, vocabulary in _DECODERS.values():
        for gpus in (1, 2, 4, 8) if hidden >= _SHARDED_WIDTH else (1,):
            for n in (queries + 2 * keys, 2 * mlp, mlp, vocabulary):
                yield Layer(n // gpus, hidden)
            yield from (Layer(hidden, k // gpus) for k in (queries, mlp))
    for hidden, mlp in _UNGATED.values():
        yield from (Layer(n, hidden) for n in (hidden, 3 * hidden, mlp))
        yield Layer(hidden, mlp)


def _experts() -> Iterator[Layer]:
    for hidden, mlp, count in _MIXTURES.values():
        yield from (Layer(2 * mlp, hidden, count), Layer(mlp, hidden, count))
        yield Layer(hidden, mlp, count)


def _usable(layers: Iterator[Layer]) -> list[Layer]:
    fitting = (each for each in layers if each.n * each.k * each.experts <= _MOST_ELEMENTS)
    return sorted({each for each in fitting if each.n % 16 == each.k % 16 == 0})


DENSE, EXPERTS = _usable(_dense()), _usable(_experts())
