"""`--save-workspace`: a row's tensors as comma-separated text, named as CUTLASS names them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmc.dialect.analysis.signature import signature_of
from gemmc.dialect.ir.casts import Array
from gemmc.tools.profile.cli.type_names import COLUMN
from gemmc.tools.profile.plan.problems import Subject, function_of
from gemmc.tools.profile.run.data import Data


def save_workspace(
    prefix: str, subject: Subject, data: Data, reference: Sequence[Array], suffix: str
) -> None:
    signature = signature_of(function_of(subject.mlir))
    names = [each.name for each in signature.arguments]
    results = [each.name for each in signature.results] if subject.is_users else ["d"]
    for start, labels, arrays in (
        (prefix, names, data.arguments),
        (prefix, results, data.results),
        (f"{prefix}_verified_by_host", results, reference),
    ):
        for name, array in zip(labels, arrays, strict=True):
            if isinstance(array, np.ndarray):
                label, matrix = _as_matrix(subject, name, array)
                np.savetxt(f"{start}_{label}{suffix}.mat", matrix, "%.17g", ", ")


def _as_matrix(subject: Subject, name: str, array: Array) -> tuple[str, Array]:
    """A, B, C and D as their logical rows, with a batch's matrices one below the other."""
    if not subject.is_users and (tensor := subject.product.tensors.get(name.upper())):
        name, array = name.upper(), array.swapaxes(-1, -2) if tensor.layout == COLUMN else array
    numbers = np.atleast_2d(array.astype(np.float64))
    return name, numbers.reshape(-1, numbers.shape[-1])
