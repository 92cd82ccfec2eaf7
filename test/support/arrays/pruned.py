"""Matrices that are pruned to 2:4, and the weights that they load as."""

import numpy as np
from support.arrays.quantized import as_torch
from support.guarded import converted, on_gpu, small_integers

import gemmc


def pruned(*shape, seed=0):
    """Small integers. Of each four, most keep two in any places, and some keep one or none."""
    random = np.random.default_rng([seed, *shape])
    ranks = random.random((*shape[:-1], shape[-1] // 4, 4)).argsort(-1)
    counts = random.choice([2] * 6 + [1, 0], (*ranks.shape[:-1], 1))
    return small_integers(*shape, seed=seed + 1) * (ranks < counts).reshape(shape)


def placed(values, dtype):
    """On the device that runs the tests."""
    array = converted(values, dtype)
    return as_torch(array, "cuda") if on_gpu() else array


def sparse_weight(values, dtype, scales=None, **options):
    scales = None if scales is None else placed(scales, "f32")
    return gemmc.load_weight("2:4", weight=placed(values, dtype), weight_scale=scales, **options)
