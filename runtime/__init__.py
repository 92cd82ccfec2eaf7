"""Loads a compiled kernel and launches it. Imports neither MLIR nor the compiler."""

from gemmc.runtime.devices import SimulatorError, device_for, gpu_unavailable_reason
from gemmc.runtime.errors import Error
from gemmc.runtime.kernel import Kernel, load

__all__ = ["Error", "Kernel", "SimulatorError", "device_for", "gpu_unavailable_reason", "load"]
