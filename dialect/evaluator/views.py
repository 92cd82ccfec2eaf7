"""What ranges, reshapes and concatenations mean."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmc.dialect.ir.casts import Array
from gemmc.dialect.rules.views import view_shape
from gemmc.runtime.errors import Error
from gemmc.runtime.format.aliases import CONCAT, REFOLD, View


def apply_view(view: View, sources: Sequence[Array]) -> Array:
    try:
        shape = view_shape(view, [source.shape for source in sources])
    except Error as error:
        raise Error(f"'{view.op}' {error}") from None
    if view.op == CONCAT:
        return np.concatenate(sources, view.axis)
    if view.op == REFOLD:
        return sources[0].reshape(shape)
    return sources[0][(*[slice(None)] * view.axis, slice(*[*view.sizes, None][:2]))]
