"""A call means what the function means at that time. Plain Python with NumPy is the oracle."""

import builtins
import copy
import dataclasses
import enum
import functools
import gc
import pickle
import sys
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from support.traced import array

import gemmc
from gemmc.frontend.tracing import trace

X, W = array(5, 8), array(8, 7)
PRODUCT = X.astype(np.float32) @ W.astype(np.float32)

# Each defines `f(x, w, *extra)`, and then comes the change.
TIMES = "def f(x, w): return x @ w * "
MODE = "class Mode({}, enum.Enum):\n A = {}\n def get(self): return k\n"
CHANGES = {
    "default": ("def f(x, w, s=2): return x @ w * s", "f.__defaults__ = (3,)"),
    "static default": ("def f(x, w, s='ab'): return x @ w * len(s)", "f.__defaults__ = ('abc',)"),
    "array default": ("def f(x, w, s=two): return x @ w * s", "f.__defaults__ = (two + 1,)"),
    "keyword default": ("def f(x, w, *, s=2): return x @ w * s", "f.__kwdefaults__['s'] = 3"),
    "keyword defaults": ("def f(x, w, *, s=2): return x @ w * s", "f.__kwdefaults__ = {'s': 3}"),
    "callee's default": (f"def g(s=2): return s\n{TIMES}g()", "g.__defaults__ = (3,)"),
    "code and parameters": (
        "def f(x, w, s=2): return x @ w * s\ndef g(a, b, s, t): return a @ b * (s + t)",
        "f.__code__, f.__defaults__ = g.__code__, (2, 1)",
    ),
    "partial": (
        "f = functools.partial(lambda x, w, s: x @ w * s, s=2)",
        "f.keywords['s'] = 3",
    ),
    "callee's partial": (
        f"g = functools.partial(lambda s=2: s)\n{TIMES}g()",
        "g.keywords['s'] = 3",
    ),
    "decorator's default": (
        "def g(x, w, *, s=7): return x @ w * s\n"
        "@functools.wraps(g)\ndef f(*args, **kw): return g(*args, **{'s': k} | kw)",
        "k = 3",
    ),
    "callable object": (
        "class F:\n def __call__(self, x, w, s=2): return x @ w * s\nf = F()",
        "F.__call__.__defaults__ = (3,)",
    ),
    "str enum": (MODE.format("str", "'a'") + f"m = Mode.A\n{TIMES}m.get()", "k = 3"),
    "int enum": (MODE.format("int", 1) + f"m = (Mode.A,)\n{TIMES}m[0].get()", "k = 3"),
    "enum argument": (
        MODE.format("str", "'a'") + "extra = Mode.A,\ndef f(x, w, m): return x @ w * m.get()",
        "k = 3",
    ),
    "equal arguments": (
        "class S(str): pass\nextra = S('a'),\nextra[0].k = 2\ndef f(x, w, m): return x @ w * m.k",
        "extra = S('a'),\nextra[0].k = 3",
    ),
    "equal callables": (
        "@dataclasses.dataclass(frozen=True)\n"
        "class G:\n k: int = dataclasses.field(compare=False)\n"
        " def __call__(self, y): return y * self.k\nextra = G(2),\ndef f(x, w, g): return g(x @ w)",
        "extra = G(3),",
    ),
    "float's subclass": (
        f"class F(float):\n def __neg__(self): return k\ns = F()\n{TIMES}-s",
        "k = 3",
    ),
    "NumPy's subclass": (
        f"class F(np.float32):\n def __new__(cls): return k\n{TIMES}F()",
        "k = 3",
    ),
    "tuple's property": (
        f"class T(tuple):\n real = property(lambda _: k)\nt = T()\n{TIMES}t.real",
        "k = 3",
    ),
    "class attribute": (f"class C: s = 2\nclass D(C): pass\n{TIMES}D.s", "D.s = 3"),
    "path": (f"c = space(d=space(s=2))\n{TIMES}c.d.s", "c.d = space(s=3)"),
    "either path": (f"a, b = space(s=2), space(s=2)\n{TIMES}(a if k else b).s", "a.s = 3"),
    "method": (
        f"class C:\n def get(self): return self.s\nc = C()\nc.s = 2\n{TIMES}c.get()",
        "c.s = 3",
    ),
    "replaced method": (
        f"class C:\n def get(self): return 2\nc = C()\n{TIMES}c.get()",
        "C.get = lambda self: 3",
    ),
    "captured self": (
        f"class C:\n def get(self): return (lambda: self.s)()\nc = C()\nc.s = 2\n{TIMES}c.get()",
        "c.s = 3",
    ),
    "builtin method": (f"d = {{0: 2}}\nget = d.get\n{TIMES}get(0)", "d[0] = 3"),
    "function's attribute": (f"def g(): pass\ng.max = 2\n{TIMES}[g][0].max", "g.max = 3"),
    "new attribute": (
        "def g(): pass\ndef f(x, w):\n try: return x @ w * g.s\n except: return x @ w * 2",
        "g.s = 3",
    ),
    "jitted attribute": (f"g = gemmc.jit(lambda: 0)\ng.s = 2\n{TIMES}g.s", "g.s = 3"),
    "reflection": (f"def g(): pass\n{TIMES}[g][0].__globals__['k']", "k = 3"),
    "attrgetter": (
        f"import operator\ndef g(): pass\n{TIMES}operator.attrgetter('__globals__')(g)['k']",
        "k = 3",
    ),
    "format": (f"def g(): pass\n{TIMES}int('{{0.__globals__[k]}}'.format(g))", "k = 3"),
    "shadowed builtin": (f"{TIMES}abs(2)", "abs = lambda _: 3"),
    "replaced builtin": (f"{TIMES}abs(2)", "__builtins__['abs'] = lambda _: 3"),
    "ufunc": (f"g = np.frompyfunc(lambda _: k, 1, 1)\n{TIMES}g(0)", "k = 3"),
    "import": (
        "def f(x, w):\n from sys import modules\n return x @ w * modules['gemmc_test_settings'].s",
        "settings.s = 3",
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_takes_effect_at_the_next_call(case, monkeypatch):
    settings = types.SimpleNamespace(s=2)
    monkeypatch.setitem(sys.modules, "gemmc_test_settings", settings)
    scope = {module.__name__: module for module in (dataclasses, enum, functools, gemmc)}
    scope |= {"np": np, "space": types.SimpleNamespace, "settings": settings, "extra": ()}
    scope |= {"k": 2, "two": np.full(7, 2, np.float32), "__builtins__": vars(builtins).copy()}
    scope["__name__"] = __name__
    definition, change = CHANGES[case]
    exec(definition, scope)
    jitted = gemmc.jit(scope["f"])
    for statement, factor in (("", 2), (change, 3)):
        exec(statement, scope)
        expected = scope["f"](X.astype(np.float32), W, *scope["extra"])
        np.testing.assert_array_equal(expected, factor * PRODUCT)
        np.testing.assert_array_equal(jitted.reference(X, W, *scope["extra"]), expected)


def test_a_kernel_follows_a_new_default():
    f = gemmc.jit(g := lambda x, w, scale=2.0: x @ w * scale)
    np.testing.assert_array_equal(f(X, W), 2 * PRODUCT)
    g.__defaults__ = (3.0,)
    np.testing.assert_array_equal(f(X, W), 3 * PRODUCT)


def test_defaults_may_be_changed_through_the_jitted_function():
    f = gemmc.jit(lambda x, w, scale=2.0, *, shift=0.0: x @ w * scale + shift)
    np.testing.assert_array_equal(f.reference(X, W), 2 * PRODUCT)
    f.__defaults__ = (3.0,)
    f.__kwdefaults__["shift"] = 1.0
    np.testing.assert_array_equal(f.reference(X, W), 3 * PRODUCT + 1)


class Layer:
    shift = 0

    def __init__(self, scale):
        self.scale = scale

    def activation(self, y):
        return gemmc.maximum(y * self.scale, -np.inf)

    @gemmc.jit
    def forward(self, x, w, bias=0):
        return self.activation(x @ w) + self.shift + bias

    @gemmc.jit
    def twice(self, x, w):
        return 2 * self.forward(x, w)

    @gemmc.jit
    @classmethod
    def of_class(cls, x, w):
        return x @ w + cls.shift

    @classmethod
    @gemmc.jit
    def of_class_outside(cls, x, w):
        return x @ w + cls.shift

    @gemmc.jit
    @staticmethod
    def static(x, w):
        return x @ w

    @staticmethod
    @gemmc.jit
    def static_outside(x, w):
        return x @ w


class Shifted(Layer):
    shift = 1


def test_a_method_sees_its_own_object_as_it_is_now():
    first, second = Layer(2), Layer(3)
    for layer in (first, second, first):
        np.testing.assert_array_equal(layer.forward(X, W), layer.scale * PRODUCT)
    first.scale = 3
    np.testing.assert_array_equal(first.forward(X, w=W, bias=1), 3 * PRODUCT + 1)
    np.testing.assert_array_equal(Layer.forward(first, X, W), 3 * PRODUCT)
    np.testing.assert_array_equal(first.twice.reference(X, W), 6 * PRODUCT)
    np.testing.assert_array_equal(first.forward.grouped([(X, W)])[0], 3 * PRODUCT)
    kernel = first.forward.compile(X, W)
    np.testing.assert_array_equal(kernel(X, W, 0), 3 * PRODUCT)
    assert second.forward.compile(X, W) is kernel


@pytest.mark.parametrize("owner", [Shifted, Shifted(1)], ids=["class", "object"])
def test_class_methods_and_static_methods(owner):
    np.testing.assert_array_equal(Layer.of_class.reference(X, W), PRODUCT)
    np.testing.assert_array_equal(owner.of_class.reference(X, W), PRODUCT + 1)
    np.testing.assert_array_equal(owner.of_class_outside(X, W), PRODUCT + 1)
    np.testing.assert_array_equal(owner.static.reference(X, W), PRODUCT)
    np.testing.assert_array_equal(owner.static_outside.reference(X, W), PRODUCT)


def test_an_object_without_a_dictionary_has_methods_too():
    class Point(NamedTuple):
        scale: int

        @gemmc.jit
        def forward(self, x, w):
            return x @ w * self.scale

    for scale in (2, 3):
        np.testing.assert_array_equal(Point(scale).forward.reference(X, W), scale * PRODUCT)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copys_methods_are_its_own(clone):
    layer = Layer(2)
    layer.kept = layer.forward
    layer.forward.reference(X, W)
    other = clone(layer)
    other.scale = 3
    np.testing.assert_array_equal(other.forward.reference(X, W), 3 * PRODUCT)
    np.testing.assert_array_equal(layer.forward.reference(X, W), 2 * PRODUCT)
    # A shallow copy shares a bound method, as it would a plain one.
    factor = 2 if clone is copy.copy else 3
    np.testing.assert_array_equal(other.kept.reference(X, W), factor * PRODUCT)


def test_a_method_does_not_keep_its_object_alive():
    layer = Layer(2)
    layer.forward(X, W)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


def test_what_is_proved_constant_is_traced_once(monkeypatch):
    layer, options = Layer(2), types.SimpleNamespace(dtype=np.float32, limits=(0, 6))

    @gemmc.jit
    def f(x, w, activation=gemmc.relu, *, mode="ab"):
        y = gemmc.clip(activation(layer.twice(x, w.T.mT)), *options.limits)
        return sum(y * len(part) for part in mode.split("a")).astype(options.dtype)

    expected = f.reference(X, W), layer.forward.reference(X, W)
    monkeypatch.setattr(trace, "recording", None)
    np.testing.assert_array_equal((f.reference(X, W), layer.forward.reference(X, W)), expected)
