"""The forms of Blackwell's instructions that another compiler's kernel has run to an exact result.

No Blackwell GPU checks the simulator, so the compiler may emit only these. `proven.txt` credits
each to one kernel, whose test checks that it does.
"""

import configparser
from pathlib import Path

_file = configparser.ConfigParser(allow_no_value=True, delimiters=["\0"])
_file.optionxform = str
_file.read_string(Path(__file__).with_suffix(".txt").read_text())

CREDITED = {name: set(_file[name]) for name in _file.sections()}
PROVEN = set().union(*CREDITED.values())


def check_credits(kernel, forms):
    missing = CREDITED.get(kernel, set()) - forms
    assert not missing, f"proven.txt credits {kernel} with forms that it did not run: {missing}"


def require_proven(forms):
    assert forms <= PROVEN, (
        f"no other compiler's kernel has exercised {sorted(forms - PROVEN)}: add one that does to "
        "test/simulator/foreign/, and credit it in test/support/foreign/proven.txt"
    )
