"""The commands. Loading a tool takes time and memory, so it can be interrupted, or fail."""

from __future__ import annotations

import importlib
import sys
from functools import partial

INTERRUPTED = 130


def _launch(name: str, module: str) -> int:
    try:
        status: int = importlib.import_module(f"gemmc.tools.{module}").main()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except MemoryError:
        cause = "out of memory"
    except ImportError as error:
        reason = str(error.__cause__ or error).strip()
        cause = f"it cannot load, as memory is short or the installation is broken: {reason}"
    print(f"{name}: error: {cause}", file=sys.stderr)
    return 1


gemm_opt = partial(_launch, "gemm-opt", "gemm_opt")
gemm_run = partial(_launch, "gemm-run", "gemm_run")
gemm_profile = partial(_launch, "gemm-profile", "profile.main")
