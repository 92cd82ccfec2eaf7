"""`torch.ops.gemmc.linear`: a quantised layer in a graph.

Under any backend it runs the layer's kernel. Ours takes it for a product, and fuses what follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gemmc.frontend.torch_backend.op import TAGS
from gemmc.frontend.weights.layer import jitted_layer

_library = torch.library.Library("gemmc", "FRAGMENT")
_library.define("linear(Tensor x, Tensor values, Tensor[] others, str form) -> Tensor", tags=TAGS)
LINEAR = torch.ops.gemmc.linear.default


def _run(x: Any, values: Any, others: Sequence[Any], form: str) -> Any:
    return jitted_layer(form)(x, values, *others)


def _fake(x: Any, values: Any, others: Sequence[Any], form: str) -> Any:
    # N is a constant to the graph, so that no pass needs to know which axis of a weight it is.
    return x.new_empty((x.shape[0], int(values.shape[-2])))


_library.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake(LINEAR, _fake, lib=_library)
