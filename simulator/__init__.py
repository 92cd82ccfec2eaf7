"""Runs PTX on the CPU, with checks that a GPU does not make. See docs/reference/simulator.md."""

from .errors import Check, SimulationError
from .memory import Memory
from .module import Module, load_module
from .tensor_map import encode_tensor_map

__all__ = ["Check", "Memory", "Module", "SimulationError", "encode_tensor_map", "load_module"]
