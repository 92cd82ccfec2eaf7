"""A mixture's quantised experts, in the place of those of transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gemmc.frontend.nn.checks import misfit, refuse_assignment
from gemmc.frontend.nn.experts_interface import fused_gate
from gemmc.frontend.nn.linear import Linear
from gemmc.frontend.nn.mixture import experts
from gemmc.frontend.nn.routing import around, route


class Experts(torch.nn.Module):  # type: ignore[misc]
    """Runs its layer as `gemmc.nn.experts`, or else each projection as one grouped product.

    `projections` are stacks under their checkpoint names, with the down projection last. `dense` is
    the module that this replaces, which knows the activation. If the checkpoint `is_stacked`, its
    names are like `down_proj_blocks`, and otherwise like `0.down_proj.qweight`.
    """

    def __init__(self, dense: Any, projections: Mapping[str, Linear], is_stacked: bool) -> None:
        super().__init__()
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.num_experts = dense.num_experts
        self._names, self._is_stacked = tuple(projections), is_stacked
        # The usual gate would only part its halves again, so they need not be joined.
        is_usual = dense._apply_gate.__name__ == "_default_apply_gate" and len(projections) == 3
        self._gate = dense._apply_gate if dense.has_gate and not is_usual else None
        self.act_fn: Any = None if self._gate else dense.act_fn
        self._gate_options = fused_gate(dense)
        self._choose_form()
        self.register_state_dict_post_hook(Experts._name_as_stored)
        self.register_load_state_dict_pre_hook(Experts._name_as_stacked)
        # Other tensors may reorder the activations.
        self.register_load_state_dict_post_hook(Experts._choose_form)

    def __setattr__(self, name: str, value: Any) -> None:
        # A stack's tensors have names like `down_proj_blocks`.
        if name.rpartition("_")[0] in vars(self).get("_names", ()):
            refuse_assignment(name)
        super().__setattr__(name, value)

    def _choose_form(self, *_: object) -> None:
        projections = [getattr(self, name) for name in self._names]
        self._options = _fused_options(self._gate_options, projections)

    @property
    def is_fused(self) -> bool:
        """Whether it runs as `gemmc.nn.experts`, and not a projection at a time."""
        return bool(self._options)

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        if not self.is_fused:
            routing = route(top_k_index, self.num_experts)
            return around(self._products, hidden_states, top_k_weights, routing)
        *first, down = [getattr(self, name) for name in self._names]
        up, bias = [each.weight for each in first], [each.bias for each in first]
        return experts(
            *(hidden_states, up if up[1:] else up[0], down.weight, top_k_index, top_k_weights),
            up_bias=bias if up[1:] and bias[0] is not None else bias[0],
            down_bias=down.bias,
            **self._options,
        )

    def _products(self, rows: Any, ends: Any) -> Any:
        *first, down = [getattr(self, name) for name in self._names]
        halves = [projection(rows, ends) for projection in first]
        if self._gate:
            hidden = self._gate(torch.cat(halves, -1) if len(halves) > 1 else halves[0])
        else:
            hidden = self.act_fn(halves[0]) * halves[1] if halves[1:] else self.act_fn(halves[0])
        return down(hidden, ends)

    def _stored_names(self, name: str) -> list[str]:
        if self._is_stacked:
            return [name.replace(".", "_", 1)]
        return [f"{expert}.{name}" for expert in range(self.num_experts)]

    def _name_as_stored(self, state: dict[str, Any], prefix: str, metadata: object) -> None:
        own = tuple(f"{prefix}{name}." for name in self._names)
        for key in [key for key in state if key.startswith(own)]:
            stack, names = state.pop(key), self._stored_names(key.removeprefix(prefix))
            for name, tensor in zip(names, [stack] if self._is_stacked else stack, strict=True):
                state[prefix + name] = tensor.clone()

    def _name_as_stacked(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """An expert's tensor that is missing or misshapen is reported, and stays as it is."""
        for name in self._names:
            projection = getattr(self, name)
            for part, like in {**projection._stored.tensors, "bias": projection.bias}.items():
                keys = [prefix + each for each in self._stored_names(f"{name}.{part}")]
                if like is None or not any(key in state for key in keys):
                    continue
                if self._is_stacked:
                    state[f"{prefix}{name}.{part}"] = state.pop(keys[0])
                    continue
                given = {key: state.pop(key) for key in keys if key in state}
                missing += [key for key in keys if key not in given]
                for key in [*given]:
                    if problem := misfit(key, given[key], like.shape[1:]):
                        errors.append(problem)
                        del given[key]
                if len(given) < len(keys):
                    own = zip(keys, projection.state_dict()[part], strict=True)
                    given = {key: given.get(key, old).to(old.device) for key, old in own}
                state[f"{prefix}{name}.{part}"] = torch.stack([*given.values()])


def _fused_options(gate: dict[str, Any], projections: Sequence[Linear]) -> dict[str, Any]:
    """Those with which `gemmc.nn.experts` computes the layer; none if it cannot."""
    scheme, *others = {each.activations for each in projections}
    is_plain = not others and (scheme is None or scheme.symmetric)
    is_plain &= all(each.order is None for each in projections)
    if projections[2:]:
        biases = {each.bias is None for each in projections[:2]}
        is_plain &= len(biases) == 1 and "interleaved" not in gate
    return gate | {"quantize": scheme} if gate and is_plain else {}
