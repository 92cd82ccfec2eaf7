"""A loaded layer in its checkpoint's own form again, whole or cut for tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gemmc.dialect.plan.workload import WHOLE
from gemmc.frontend.errors import error_here
from gemmc.frontend.weights import nf4
from gemmc.frontend.weights.checkpoints import stored_values
from gemmc.frontend.weights.repacking import plain_bytes
from gemmc.frontend.weights.tensors import Options
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import Weight

# No word of codes or of zero points holds more than this many.
_PER_WORD = 8
_GROUP_INDICES = ("g_idx", "weight_g_idx")


@dataclass(frozen=True)
class Stored:
    """What a weight does not tell of the tensors that it came from.

    The values can be laid out again, so `tensors` has only their type and shape, as a meta tensor.
    The others are small, and loading may lose some of their bits, so those stay on the host.
    `axes` names the last axes of each that the format's reader took.
    """

    format: str
    options: Options
    tensors: Mapping[str, Any]
    axes: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(
        cls,
        format: str,
        options: Options,
        tensors: Mapping[str, Any],
        axes: Mapping[str, tuple[str, ...]],
    ) -> Stored:
        values = next(iter(axes))
        kept = {
            name: tensor.to("meta" if name == values else "cpu", copy=True).contiguous()
            for name, tensor in tensors.items()
        }
        return cls(format, options, kept, axes)

    def restored(self, weight: Weight) -> dict[str, Any]:
        """Copies on the host of the tensors that were loaded, bit for bit.

        A weight on the meta device has no values, so their tensor stays there too.
        """
        tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        like = tensors[name := next(iter(self.axes))]
        if weight.arrays[0].is_meta:
            return tensors
        bits = stored_values(self.format, name, weight)
        return tensors | {name: bits.reshape(-1).cpu().view(like.dtype).reshape(like.shape)}

    def cut(
        self, weight: Weight, dim: int, index: int, count: int
    ) -> tuple[Options, dict[str, Any]]:
        """One of `count` equal parts of N (`dim` 0) or of K (1), and how to read it."""
        axis, extent, (rows, group) = "NK"[dim], weight.shape[dim - 2], weight.encoding.block
        multiple = math.lcm(_PER_WORD, weight.encoding.block[dim] or 1)
        if count > 1 and extent % (count * multiple):
            raise error_here(
                f"{axis} = {extent} does not cut into {count} parts that are multiples of "
                f"{multiple}, as a weight of {weight.encoding} needs"
            )
        if count > 1 and dim == 1 and weight.order is not None:
            raise error_here(
                "activation reordering scatters each group over all of K, so this layer can be "
                "cut only along its outputs, with dim=0"
            )

        def part(tensor: Any, along: int) -> Any:
            return tensor.chunk(count, along)[index] if tensor.shape[along] > 1 else tensor

        tensors = self.restored(weight)
        if self.format == "nf4":
            arrays = plain_bytes(weight), weight.arrays[1]
            return self.options, _nf4_part(tensors, *(part(x, dim) for x in arrays))
        for name, labels in self.axes.items():
            for along, label in enumerate(labels, -len(labels)):
                tensors[name] = part(tensors[name], along) if axis in label else tensors[name]
            if name == "weight_shape":
                tensors[name][..., dim - 2] //= count
            elif name in _GROUP_INDICES and dim == 1:
                # The groups are in order, and each part numbers its own from 0.
                tensors[name] = tensors[name][..., : extent // count]
        # A part's shapes may leave a doubt that the whole's did not.
        if not weight.encoding.has_scales:
            return self.options, tensors
        options = self.options._replace(bits=DTYPES[weight.encoding.element].bits)
        if rows > 1 and group:
            return options._replace(block=(rows, group)), tensors
        return options._replace(group_size=group or WHOLE), tensors


def _nf4_part(whole: Mapping[str, Any], values: Any, scales: Any) -> dict[str, Any]:
    """Nested blocks run across rows, so a part has plain scales."""
    shape = len(values), 2 * values.shape[1]
    state = nf4.state_of(shape, shape[1] // scales.shape[1], whole[nf4.STATE].numpy().tobytes())
    return {
        "weight": nf4.swapped(values).reshape(-1, 1),
        nf4.SCALES: scales.reshape(-1),
        nf4.TABLE: whole[nf4.TABLE],
        nf4.STATE: torch.from_numpy(state),
    }
