"""One BLAS thread a process: parallel workers that each start a pool spend their time spinning."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
