"""What a GPU is, and which targets suit it. Asking opens no CUDA context."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gemmc.runtime.devices.driver import call, cuda_version, device_attribute, require_gpus
from gemmc.runtime.errors import Error

Capability = tuple[int, int]

# Their PTX runs on every later GPU too, and has run on Hopper. The latest comes first.
_PORTABLE = ("sm_89", "sm_86", "sm_80")
# These run on one architecture only. No GPU has yet run the code of the untried ones.
_TRIED = ("sm_90a",)
_UNTRIED = ("sm_100a", "sm_103a", "sm_120a", "sm_121a")

_DRIVER_FILE = Path("/proc/driver/nvidia/version")


def sm_number(target: str) -> int:
    """90 for `sm_90a`."""
    return int(target.removeprefix("sm_").removesuffix("a"))


def capability_of(target: str) -> Capability:
    """(8, 6) for `sm_86`."""
    return divmod(sm_number(target), 10)


class Model(NamedTuple):
    name: str
    capability: Capability

    def __str__(self) -> str:
        return "{} (sm_{}{})".format(self.name, *self.capability)

    @property
    def targets(self) -> tuple[str, ...]:
        """The newest target that it runs, and after an untried one, the one to fall back on."""
        own = [name for name in (*_TRIED, *_UNTRIED) if capability_of(name) == self.capability]
        portable = [name for name in _PORTABLE if capability_of(name) <= self.capability]
        return tuple([*own, *portable][: 2 if set(own) & set(_UNTRIED) else 1])

    def check_supported(self, ordinal: int) -> None:
        if not self.targets:
            raise Error(
                f"cuda:{ordinal} is {self}, and gemmc needs sm_80 or newer; "
                "GEMMC_DEVICE=simulator runs host arrays on the CPU"
            )


def model_of(ordinal: int) -> Model:
    require_gpus(ordinal)
    device = call("cuDeviceGet", ordinal)
    name = call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode(errors="replace")
    major, minor = (device_attribute(device, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
    return Model(name, (major, minor))


def driver_release() -> str:
    """Such as `580.65.06 for CUDA 13.0`. Not every system tells the first part."""
    found = None
    with suppress(OSError):
        found = re.search(r" (\d{3,}\.[\d.]+ )", _DRIVER_FILE.read_text(errors="replace"))
    return f"{found[1] if found else ''}for CUDA {cuda_version()}"
