"""Our pass as Inductor takes it. It sees the ATen ops of the forward and the backward graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._inductor import config, custom_graph_pass

from gemmc.frontend.cache import disk
from gemmc.frontend.torch_backend import cpp_wrapper, in_place, op, report
from gemmc.frontend.torch_backend.fusion import fuse_products

# Inductor tells a pass of this class whether its graph is for inference. PyTorch 2.11 has none.
_Pass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass
)


class FuseProducts(_Pass):  # type: ignore[misc]
    """Inductor has one slot for such a pass, so this first runs whatever was there."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = (
            list(earlier) if isinstance(earlier, Sequence) else [earlier] * bool(earlier)
        )

    def __call__(self, graph: fx.Graph, **context: bool) -> None:
        for each in self._earlier:
            each(graph, **(context if isinstance(each, _Pass) else {}))
        report.add(fuse_products(graph))
        if config.cpp_wrapper:
            for call in graph.find_nodes(op="call_function", target=op.RUN):
                cpp_wrapper.rewrite(call)
        else:
            in_place.remove_copies(graph)

    def uuid(self) -> str | None:
        """Part of the key of Inductor's caches. None bypasses them: a hit would skip the pass."""
        earlier = [each.uuid() if hasattr(each, "uuid") else None for each in self._earlier]
        if report.is_wanted() or None in earlier:
            return None
        return disk.entry_name("pass", earlier)
