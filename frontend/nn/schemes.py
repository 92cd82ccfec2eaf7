"""Reads a `quantization_config`: the scheme that it gives each layer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, NoReturn, Protocol

from gemmc.frontend.errors import error_here
from gemmc.frontend.weights.checkpoints import checked_options
from gemmc.frontend.weights.layer import Activations
from gemmc.frontend.weights.tensors import Options
from gemmc.runtime.errors import Error
from gemmc.runtime.support.notices import say_once

Config = Mapping[str, Any]
# The rows and columns that share a scale, where None is all of them.
Block = tuple[int | None, int | None]
_TENSOR: Block = (None, None)
_CHANNEL: Block = (1, None)


class Scheme(NamedTuple):
    """`required` names the tensors without which the format would read another scheme.

    `kind` is "int" or "float", where the format could hold either. The fields after it say
    what else the config rules out: a `weight_scale` for any but one of the `blocks`, zero points
    off the middle of the range, and activation reordering.
    """

    format: str
    options: Options = Options()
    activations: Activations | None = None
    required: tuple[str, ...] = ()
    kind: str | None = None
    blocks: tuple[Block, ...] = ()
    is_symmetric: bool = False
    is_in_order: bool = False


class Schemes(Protocol):
    def __call__(self, *names: str) -> Scheme | None:
        """None is a layer that the config leaves alone.

        The first name is the checkpoint's. transformers may give the module another, and a config
        has whichever its maker saw, so a scheme is found under any of them.
        """


_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
# Each of ModelOpt's algorithms, with its bits, its scale block and its activations.
_ALGORITHMS: dict[str, tuple[int, Block, Activations | str | None]] = {
    "FP8": (8, _TENSOR, Activations("e4m3", static=True)),
    "FP8_PER_CHANNEL_PER_TOKEN": (8, _CHANNEL, Activations("e4m3")),
    "NVFP4": (4, (1, 16), "NVFP4"),
    "W4A16_NVFP4": (4, (1, 16), None),
    "MXFP8": (8, (1, 32), "MXFP8"),
}


def read_config(config: Config) -> Schemes:
    """Refuses at once whatever scheme it names that we lack."""
    try:
        is_early_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
        method = "bitsandbytes" if is_early_bitsandbytes else config["quant_method"]
        if (read := _METHODS.get(method.lower())) is None:
            _refuse(f"quant_method {method!r}", _METHODS)
        return read(config)
    except Error:
        raise
    except KeyError as error:
        raise error_here(f"the quantization_config lacks {error}") from None
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise error_here(f"the quantization_config is malformed: {error}") from None


def _refuse(what: str, supported: Iterable[object] = ()) -> NoReturn:
    others = ", ".join(map(str, supported))
    raise error_here(
        f"the quantization_config has {what}, which is not supported"
        + (f"; these are: {others}" if others else "")
    )


def _check(config: Config, key: str, *supported: object) -> Any:
    """The first that is `supported` is also the default."""
    value = supported[0] if config.get(key) is None else config[key]
    if (value := value.lower() if isinstance(value, str) else value) not in supported:
        _refuse(f"{key} = {config[key]!r}", filter(None, supported))
    return value


def _scheme(format: str, *rest: Any, **options: Any) -> Scheme:
    return Scheme(format, checked_options(format, Options(**options)), *rest)


def _left_in_16_bits(what: str) -> None:
    say_once(f"this checkpoint's {what} activations stay in 16 bits")


def _unless_listed(scheme: Schemes | Scheme, config: Config, *keys: str) -> Schemes:
    """An entry of such a list is any run of a name's parts, and may have wildcards."""
    patterns = [f"*.{entry}.*" for key in keys for entry in _names(config, key)]

    def find(*names: str) -> Scheme | None:
        # An entry is loose enough to match the other names by chance.
        if any(fnmatchcase(f".{names[0]}.", pattern) for pattern in patterns):
            return None
        return scheme if isinstance(scheme, Scheme) else scheme(*names)

    return find


def _first_match(
    rules: Sequence[tuple[re.Pattern[str], Scheme | None]], usual: Scheme | None = None
) -> Schemes:
    def find(*names: str) -> Scheme | None:
        return next((found for pattern, found in rules if any(map(pattern.match, names))), usual)

    return find


def _names(config: Config, key: str) -> list[str]:
    names = config.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{key} must be a list of names, and is {names!r}")
    return names


def _gptq(config: Config) -> Schemes:
    """In GPTQModel's `dynamic`, the first pattern that matches overrides a layer or leaves it."""

    def scheme(settings: Config) -> Scheme:
        key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        _check(settings, "pack_dtype", "int32")
        for lacking in ("is_marlin_format", "adapter", "rotation"):
            _check(settings, lacking, False)
        required = ("g_idx",) if _check(settings, "desc_act", False, True) else ()
        options = {"bits": settings["bits"], "group_size": settings.get("group_size")}
        found = _scheme(_check(settings, key, "gptq", "gptq_v2"), None, required, **options)
        return found._replace(
            is_symmetric=settings.get("sym") is True, is_in_order=settings.get("desc_act") is False
        )

    rules = [
        (re.compile(key.removeprefix("+:")), scheme({**config, **changes}))
        if not key.startswith("-:")
        else (re.compile(key.removeprefix("-:")), None)
        for key, changes in (config.get("dynamic") or {}).items()
    ]
    return _first_match(rules, scheme(config))


def _awq(config: Config) -> Schemes:
    for key in ("version", "format"):
        _check(config, key, "gemm")
    _check(config, "zero_point", True)
    _check(config, "bits", 4)
    scheme = _scheme("awq", group_size=config.get("group_size"))
    return _unless_listed(scheme, config, "modules_to_not_convert")


def _bitsandbytes(config: Config) -> Schemes:
    _check(config, "load_in_8bit", False)
    # Where it is left out, bitsandbytes means its own fp4.
    _check({"bnb_4bit_quant_type": "fp4", **config}, "bnb_4bit_quant_type", "nf4")
    return _unless_listed(Scheme("nf4"), config, "llm_int8_skip_modules")


def _fp8(config: Config) -> Schemes:
    _check(config, "fmt", "e4m3")
    is_static = _check(config, "activation_scheme", "dynamic", "static") == "static"
    block = config.get("weight_block_size")
    scheme = _scheme("fp8-block" if block else "compressed-tensors", block=block)
    group = block[1] if block and not is_static else None
    activations = Activations("e4m3", is_static, group)
    blocks = () if block else (_TENSOR, _CHANNEL)
    scheme = scheme._replace(activations=activations, kind="float", blocks=blocks)
    return _unless_listed(scheme, config, "modules_to_not_convert", "ignored_layers")


def _mxfp4(config: Config) -> Schemes:
    return _unless_listed(Scheme("mxfp4"), config, "modules_to_not_convert")


def _modelopt(config: Config) -> Schemes:
    def scheme(settings: Config) -> Scheme:
        if (algorithm := settings["quant_algo"]) not in _ALGORITHMS:
            _refuse(f"quant_algo = {algorithm!r}", _ALGORITHMS)
        bits, block, activations = _ALGORITHMS[algorithm]
        if isinstance(activations, str):
            _left_in_16_bits(activations)
            activations = None
        return _scheme("modelopt", activations, bits=bits)._replace(blocks=(block,))

    ignored = "ignore", "exclude_modules"
    if config["quant_algo"] != "MIXED_PRECISION":
        return _unless_listed(scheme(config), config, *ignored)
    layers = {name: scheme(settings) for name, settings in config["quantized_layers"].items()}

    def find(*names: str) -> Scheme | None:
        """A block of experts may be listed as one."""
        listed = next((layers[name] for name in names if name in layers), None)
        return listed or (find(*(x.rpartition(".")[0] for x in names)) if any(names) else None)

    return _unless_listed(find, config, *ignored)


def _compressed_tensors(config: Config) -> Schemes:
    """A target that is a layer's name comes before a pattern, and that before its class."""
    _check(config.get("sparsity_config") or {}, "format", "dense")
    if (config.get("transform_config") or {}).get("config_groups"):
        _refuse("a transform_config, with rotations of the activations")
    targets: dict[str, Scheme | None] = {}
    for group in (config.get("config_groups") or {}).values():
        settings = {**group, "format": group.get("format") or config["format"]}
        targets |= dict.fromkeys(_names(group, "targets"), _compressed_scheme(settings))
    ranked = sorted(targets, key=lambda target: (target == "Linear", "re:" in target, target))
    ignored = [(_target(each), None) for each in _names(config, "ignore")]
    return _first_match([*ignored, *((_target(each), targets[each]) for each in ranked)])


def _target(text: str) -> re.Pattern[str]:
    if text.startswith("re:"):
        return re.compile(text.removeprefix("re:"))
    return re.compile("" if text == "Linear" else f"{re.escape(text)}$")


def _compressed_scheme(group: Config) -> Scheme | None:
    if not (weights := group["weights"]):
        return None
    format = _check(group, "format", *_COMPRESSED_FORMATS)
    if group.get("output_activations"):
        _refuse("output_activations")
    kind = _check(weights, "type", "int", "float")
    bits = _check(weights, "num_bits", 8, 4)
    required = {
        "weight_zero_point": not _check(weights, "symmetric", True, False),
        "weight_g_idx": weights.get("actorder") in (True, "group", "dynamic"),
    }
    activations = _compressed_activations(group.get("input_activations"))
    # The int8 instruction needs an i8 weight, so values that come in bytes stay there for it.
    keeps_bytes = "pack" not in format and activations and activations.dtype == "i8"
    size, strategy = weights.get("group_size"), str(weights.get("strategy")).lower()
    scheme = _scheme(
        "compressed-tensors",
        activations,
        tuple(name for name, is_needed in required.items() if is_needed),
        kind,
        bits=None if keeps_bytes else bits,
        group_size=size,
        block=_block(weights.get("block_structure")),
    )
    blocks = {"tensor": _TENSOR, "channel": _CHANNEL, "group": (1, size)}
    return scheme._replace(
        blocks=(blocks[strategy],) if strategy in blocks else (),
        is_symmetric=not required["weight_zero_point"],
        is_in_order=not required["weight_g_idx"],
    )


def _block(structure: Any) -> Any:
    return [*map(int, structure.split("x"))] if isinstance(structure, str) else structure


def _compressed_activations(inputs: Config | None) -> Activations | None:
    if not inputs:
        return None
    kind, bits = _check(inputs, "type", "int", "float"), inputs.get("num_bits", 8)
    if bits != 8 or "uint8" in str(inputs.get("scale_dtype")):
        _left_in_16_bits("MXFP8" if bits == 8 else f"{bits}-bit")
        return None
    is_static = not _check(inputs, "dynamic", False, True)
    _check(inputs, "strategy", "tensor", *(() if is_static else ("token", "group")))
    if not is_static and inputs.get("strategy") == "tensor":
        # A scale that is found for the whole tensor would tie a token's result to its batch.
        say_once("this checkpoint's activations get a scale for each token, not for each tensor")
    group = inputs.get("group_size") if inputs.get("strategy") == "group" else None
    is_symmetric = _check(inputs, "symmetric", True, False)
    return Activations("i8" if kind == "int" else "e4m3", is_static, group, is_symmetric)


_METHODS: dict[str, Callable[[Config], Schemes]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}
