"""Fits the shipped corrections of the cost model to `bench/timings/`. It needs no GPU."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from gemmc.passes.planning.correction import shipped, shipped_path
from gemmc.runtime.support import files
from gemmc.tools.calibrate import timings
from gemmc.tools.calibrate.fitting import examples_of, fit

FOLDER = Path(__file__).with_name("timings")
# The planner takes the least of thousands of estimates, and so finds where a fit errs on the low
# side. Only this share of the factor's logarithm is kept.
_TRUST = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fit_model", description=__doc__)
    parser.add_argument("--score", action="store_true", help="only score what ships")
    options = parser.parse_args()
    stored = [timings.read(path) for path in sorted(FOLDER.glob("*.xz"))]
    for target in dict.fromkeys(each.target for each in stored):
        examples = examples_of(each for each in stored if each.target == target)
        if not options.score:
            fitted = fit(examples.where(~examples.is_held_out))
            *hidden, last = fitted.layers
            shrunk = replace(fitted, layers=[*hidden, _TRUST * last])
            files.write_atomically(shipped_path(target), shrunk.encoded())
        held_out, correction = examples.where(examples.is_held_out), shipped(target)
        print(f"{target}: {examples.is_real.sum()} timings. On held-out layers:")
        for is_grouped, label in enumerate(("no groups", "groups")):
            own = held_out.where(held_out.is_grouped == is_grouped)
            print(f"  {label + ', analysis':20} {own.score(None)}")
            print(f"  {label + ', learned':20} {own.score(correction)}")
        for kind in dict.fromkeys(held_out.kinds):
            print(f"  {kind:20} {held_out.where(held_out.kinds == kind).score(correction)}")


if __name__ == "__main__":
    main()
