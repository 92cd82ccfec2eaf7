"""Runs every .mlir file under test/. Needs only lit, FileCheck and gemm-opt on the path."""

import hashlib
import os
import sys
import tempfile

import lit.formats

config = globals()["config"]  # lit defines it before it runs this file.

config.name = "gemmc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(os.path.abspath(__file__))

checkout = hashlib.sha256(config.test_source_root.encode()).hexdigest()[:12]
config.test_exec_root = os.path.join(tempfile.gettempdir(), f"gemmc-lit-{os.getuid()}-{checkout}")

# The tools beside lit come first, so that a virtual environment need not be activated.
search_path = [os.path.dirname(sys.executable), os.environ.get("PATH", "")]
config.environment["PATH"] = os.pathsep.join(search_path)
config.environment["GEMMC_DEVICE"] = "simulator"
config.environment["GEMMC_TRACEBACK"] = "1"
if "PYTHONPATH" in os.environ:
    entries = os.environ["PYTHONPATH"].split(os.pathsep)
    config.environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))

# A pass's test matches one op to a line, whatever its values are called. Only tests of the printer
# need the names and line breaks, and they say %readable-opt.
config.substitutions.append((r"\bgemm-opt\b", "gemm-opt --plain"))
config.substitutions.append(("%readable-opt", "gemm-opt"))
config.substitutions.append(("%examples", os.path.join(config.test_source_root, "..", "examples")))
