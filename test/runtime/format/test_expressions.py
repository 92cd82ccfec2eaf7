import pytest

from gemmc.runtime import Error
from gemmc.runtime.format.expressions import Expressions, function_of, python_source


def test_arithmetic_is_exact_and_rounds_down():
    texts = ["ceildiv(m, 4)", "-m // 4", "-m % 4", "min(m, 3, 5) * max(m, 2)", "m * 4294967296"]
    assert Expressions(texts, {"m"})({"m": 9}) == (3, -3, 3, 27, 9 << 32)


@pytest.mark.parametrize(
    "text", ["min(max(m, 2), ceildiv(20, min(m, 4))) - max(m, 5)", "max(min(m, 3), m - 4, 2)"]
)
def test_inlined_source_gives_the_same_values(text):
    inlined, plain = function_of(["x"], python_source(text, {"m": "x"})), Expressions([text], {"m"})
    assert [inlined(m) for m in range(1, 9)] == [plain({"m": m})[0] for m in range(1, 9)]


def test_a_power_is_exact_within_64_bits_and_stays_cheap_beyond():
    texts = ["power(3, m)", "power(m, -1)", "power(-1, m * 99)", "power(power(m, m * 99), m * 99)"]
    *exact, vast = Expressions(texts, {"m"})({"m": 39})
    assert exact == [3**39, 1, -1]
    assert 64 < vast.bit_length() < 5000
    assert function_of(["x"], python_source(texts[0], {"m": "x"}))(39) == 3**39


def test_logic_short_circuits():
    assert Expressions(["m == 0 or 8 % m == 0", "not 0 <= m < 1"], {"m"})({"m": 0}) == (1, 0)


def test_division_by_zero_is_an_error():
    with pytest.raises(Error, match=r"divides by zero in: ceildiv\(1, m\)$"):
        Expressions(["m", "ceildiv(1, m)"], {"m"})({"m": 0})


@pytest.mark.parametrize(
    "text",
    [
        *["", "m +", "n", "min", "m, m", "1.5", "1e3", "1j", "None", "'m'", "m\0", "m\n"],
        *["m.real", "m[0]", "m ** m", "m << m", "m / 2", "m is m", "m if m else m", "lambda: m"],
        *["print(m)", "m(1, 2)", "min(m)", "min(*m)", "min(m, m, key=m)", "ceildiv(m, m, m)"],
        *["(m for m in m)", "(m := 1)", "1or m", "0x10", str(2**64)],
        pytest.param("(" * 500 + "m" + ")" * 500, id="parentheses"),
        pytest.param("-" * 4000 + "m", id="signs"),
        pytest.param("m+" * 2000 + "m", id="sum"),
        pytest.param("min(" + "m," * 3000 + "m)", id="long"),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(Error, match="bad expression"):
        Expressions([text], {"m"})
