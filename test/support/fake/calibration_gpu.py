"""Runs gemm-profile on the fake driver, on small layers that are not computed."""

import sys

from support.fake import driver

from gemmc import simulator
from gemmc.tools.calibrate import kinds
from gemmc.tools.calibrate.layers import Layer
from gemmc.tools.profile import main

if __name__ == "__main__":
    kinds.DENSE[:], kinds.EXPERTS[:] = [Layer(256, 512)], [Layer(256, 256, 4)]
    kinds._MOST_ROWS_LOG2, kinds._USUAL_ROWS_LOG2 = 7, 6.5
    simulator.Module.launch = lambda *_, **__: None
    driver.milliseconds = lambda ptx: 2.0
    sys.exit(main.main())
