"""Functions that are written once, and that gemmc and PyTorch each differentiate."""

from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

import gemmc


def _pool(x, window, kind="sum"):
    blocks = x.unflatten(-1, (-1, window[1])).unflatten(-3, (-1, window[0]))
    return getattr(blocks, {"max": "amax", "min": "amin"}.get(kind, kind))((-3, -1))


def _iota(x, axis):
    shape = [-1 if at == axis % x.ndim else 1 for at in range(x.ndim)]
    return torch.arange(x.shape[axis], device=x.device).view(shape).expand(x.shape)


def _group_of(ends, count):
    """Each line's group, and whether it has one."""
    groups = torch.bucketize(torch.arange(count, device=ends.device), ends, right=True)
    return groups.clamp(max=len(ends) - 1), groups < len(ends)


def _matmul(a, b, ends):
    groups, is_grouped = _group_of(ends, a.shape[b.ndim == 2])
    if b.ndim == 3:
        return torch.einsum("mk,mkn->mn", a, b[groups]) * is_grouped[:, None]
    return torch.stack([(a * (is_grouped & (groups == at))) @ b for at in range(len(ends))])


def _both(function):
    return lambda a, b: function(*(torch.as_tensor(x, dtype=torch.float64) for x in (a, b)))


_ALIKE = "abs round relu sigmoid tanh erf exp log sin cos sqrt rsqrt clip where logsumexp"
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in _ALIKE.split()},
    maximum=_both(torch.maximum),
    minimum=_both(torch.minimum),
    gelu=functional.gelu,
    silu=functional.silu,
    split=lambda x, parts, axis=-1: torch.tensor_split(x, parts, axis),
    concatenate=torch.concatenate,
    take_along_axis=torch.take_along_dim,
    pool=_pool,
    iota=_iota,
    matmul=_matmul,
    per_group=lambda v, ends, rows: v[_group_of(ends, rows)[0]].view(rows, -1),
    cast=lambda x, dtype: x,
)
GEMMC = SimpleNamespace(
    **{name: getattr(gemmc, name) for name in vars(TORCH).keys() - {"cast", "per_group"}},
    per_group=lambda v, ends, rows: gemmc.per_group(v, ends),
    cast=lambda x, dtype: x.astype(dtype),
)


def run(library, text, arguments):
    """The text is statements and then an expression, with ';' between, on arguments by name."""
    *statements, results = map(str.strip, text.split(";"))
    scope = vars(library) | arguments
    exec("\n".join(statements), scope)
    results = eval(results, scope)
    return results if isinstance(results, tuple) else (results,)


def jitted(text, names, **options):
    def layer(*arguments):
        return run(GEMMC, text, dict(zip(names, arguments, strict=True)))

    return gemmc.jit(layer, **options)


def tensors(shapes, device, dtype=torch.float64, seed=0):
    """A shape becomes random values that need a gradient, and anything else stays as it is."""
    generator = torch.Generator().manual_seed(seed)

    def tensor(given):
        if not isinstance(given, tuple):
            return given.to(device) if torch.is_tensor(given) else given
        values = torch.randn(given, generator=generator, dtype=torch.float64)
        scale = max(given[-2:]) ** -0.25 if len(given) > 1 and min(given) else 1
        return (values * scale).to(device, dtype).requires_grad_()

    return {name: tensor(given) for name, given in shapes.items()}


def gradients(results, leaves, used=None):
    """For cotangents that bf16 holds, of the results that are `used`."""
    generator = torch.Generator().manual_seed(1)
    pairs = [
        (y, torch.randn(y.shape, generator=generator).bfloat16().to(y))
        for at, y in enumerate(results)
        if y.requires_grad and (used is None or at in used)
    ]
    outputs, cotangents = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)


def check(text, arguments, tolerance=1e-10, used=None, function=None, oracle=None):
    """Compares results and gradients with PyTorch's in f64, relative to each one's norm."""

    def is_leaf(x):
        return torch.is_tensor(x) and x.requires_grad

    def widened(x):
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x.detach().double().requires_grad_(x.requires_grad) if is_float else x

    exact = {name: widened(x) for name, x in arguments.items()}
    found = (function or jitted(text, list(arguments)))(*arguments.values())
    expected = run(TORCH, oracle or text, exact)
    names = [name for name, x in arguments.items() if is_leaf(x)]
    ours = gradients(found, [arguments[name] for name in names], used)
    theirs = gradients(expected, [exact[name] for name in names], used)
    labels = [*(f"result {at}" for at in range(len(found))), *names]
    for label, x, y in zip(labels, (*found, *ours), (*expected, *theirs), strict=True):
        assert (x is None) == (y is None), f"{label} of {text}"
        if x is not None:
            assert x.shape == y.shape, f"{label} of {text}"
            error, size = (x.double() - y).norm().item(), y.double().norm().item()
            assert error <= tolerance * size + tolerance * 1e-3, f"{label} of {text}: {error, size}"
    return ours


_SMOOTH = (
    *(f"{name}({{}})" for name in ("gelu", "silu", "sigmoid", "tanh", "erf", "sin", "cos")),
    *("gelu({}, approximate='tanh')", "exp(-{0} * {0})", "log({0} * {0} + 1)", "-{}", "{} ** 2"),
    "rsqrt({0} * {0} + 1)",
)
_KINKED = ("relu({})", "abs({})", "clip({}, -0.5, 0.7)", "where({0} > 0.1, {0}, 0.3 * {0})")


def random_function(seed, dtype="f64"):
    """Its text, and its arguments' shapes. With another `dtype` than f64 it has no kinks."""
    random = np.random.default_rng(seed)
    shapes, steps, values = {}, [], {}

    def pick(choices):
        return choices[random.integers(len(choices))]

    def argument(*shape):
        shapes[name := f"a{len(shapes)}"] = shape
        return name

    def alike(y):
        return pick([name for name, shape in values.items() if shape == values[y]])

    def product(y):
        *leading, rows, columns = values[y]
        lhs, width = f"cast({y}, '{dtype}')", pick((4, 8, 12, 20))
        match pick(("plain", "plain", "turned", "left", "gate", "both", "batched")):
            case "turned":
                return f"{lhs} @ {argument(width, columns)}.T"
            case "left":
                return f"{argument(width, rows)} @ {lhs}"
            case "gate":
                first, second = (argument(columns, width) for _ in range(2))
                return f"silu({lhs} @ {first}) * ({lhs} @ {second})"
            case "both":
                return f"{lhs} @ cast({alike(y)}, '{dtype}').mT"
            case "batched":
                return f"{lhs} @ {argument(*(leading or [2]), columns, width)}"
        return f"{lhs} @ {argument(columns, width)}"

    def work(y):
        shape, axis = values[y], pick((-1, -1, -2))
        *_, rows, columns = shape
        totals = ("sum", "mean", *("amax", "amin") * (dtype == "f64"))
        kinds = ["unary", "unary", "bias", "bias", "join", "spread", "softmax", "mask", "concat"]
        kinds += ["range", "rotate"] * (shape[axis] > 2) + ["heads"] * (not columns % 4)
        kinds += ["halves", "steps", "pool"] * (not rows % 2 and not columns % 2 and not is_cut)
        match pick(kinds):
            case "bias":
                other = argument(*pick((shape, (columns,), (rows, 1), (1, columns), (), (1,))))
                return f"{y} {pick('+-*')} {other}"
            case "join":
                return pick(("{} * {}", "{} + {}", "{} / (2 + sin({}))")).format(y, alike(y))
            case "spread":
                return f"{y} * tanh({y}).{pick(totals)}({axis}, keepdim=True)"
            case "softmax":
                return f"exp({y} - logsumexp({y}, {axis}, True))"
            case "mask":
                return f"where(iota({y}, -1) < iota({y}, -2) + 3, {y}, 1.0)"
            case "concat":
                return f"concatenate([{y}, sin({alike(y)})], {axis})"
            case "range":
                return f"{y}[..., {pick(('1:', ':-1', '1:3', '-2:'))}{', :' * (axis == -2)}]"
            case "rotate":
                return f"{y} + 2 * concatenate(split({y}, [2], {axis})[::-1], {axis})"
            case "heads":
                heads = f"{y}.unflatten(-1, {pick(((-1, 4), (2, -1)))})"
                return f"({heads} * {heads}.mean(-1)[..., None]).flatten(-2)"
            case "halves":
                return f"silu(split({y}, 2, {axis})[0]) * split({y}, 2, {axis})[1]"
            case "steps":
                return f"{y}[..., 1::2] * sigmoid({y}[..., ::2])"
            case "pool":
                kind = pick(totals).removeprefix("a")
                return f"pool({y}, {pick(((1, 2), (2, 2)))}, '{kind}')"
        return pick(_SMOOTH + _KINKED * (dtype == "f64")).format(y)

    first = argument(*pick(((), (), (), (2,), (2, 3))), pick((1, 6, 10)), pick((4, 8, 12)))
    values[first], is_cut = shapes[first], False
    makers = [product] * int(random.integers(1, 3)) + [work] * int(random.integers(1, 5))
    for maker in (makers[at] for at in random.permutation(len(makers))):
        source = list(values)[-1] if random.random() < 0.8 else pick(list(values))
        steps.append(f"{(name := f'v{len(steps)}')} = {maker(source)}")
        is_cut |= any(word in steps[-1] for word in ("split", "::", "pool"))
        values[name] = tuple(run(TORCH, "; ".join([*steps, name]), tensors(shapes, "cpu"))[0].shape)
    bodies = "".join(step.partition("=")[2] for step in steps)
    results = [name for name in list(values)[1:] if name not in bodies]
    if random.random() < 0.4:
        total = pick(("sum(-1)", "sum(-2)", "sum()", "mean(-1)", "mean()", "sum(0)"))
        results[-1] = f"{results[-1]}.{total}"
    return "; ".join([*steps, ", ".join(results) + ","]), shapes
