"""The kernel file: a header, the description as JSON, then the code as blobs.

The JSON mirrors the dataclasses of `description.py` field for field, and their annotations are
the schema that it is read against. docs/reference/kernel-file.md specifies the format.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import struct
import types
import typing
from typing import Any

from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program, Scalar, TensorMap

MAGIC = b"\x89GEMMC\r\n"
VERSION = 2
MAX_BYTES = 256 * 2**20

# The magic, the version, the sizes of the JSON and of the blobs, and the SHA-256 of those two.
HEADER = struct.Struct("<8sIIQ32s")

_BLOB_FIELDS = ("mlir", "ptx", "cubin")
# A file without these is written as version 1, which every release reads.
_FIELDS_OF_VERSION_2 = ("module", "further")
_KINDS = {"scalar": Scalar, "tensor_map": TensorMap}
_MAX_NESTING = 32


@dataclasses.dataclass(frozen=True)
class _Contents:
    program: Program
    max_sms: int | None


def encode(program: Program, max_sms: int | None) -> bytes:
    blobs = bytearray()
    text = json.dumps(_to_json(_Contents(program, max_sms), blobs), separators=(",", ":")).encode()
    size = HEADER.size + len(text) + len(blobs)
    if size > MAX_BYTES:
        raise Error(f"{program.name} takes {size} bytes; a kernel file holds {MAX_BYTES}")
    body = text + blobs
    version = VERSION if any(variant.further for variant in program.variants) else 1
    return HEADER.pack(MAGIC, version, len(text), len(blobs), hashlib.sha256(body).digest()) + body


def is_kernel_file(data: bytes) -> bool:
    """True also of one that is cut short or was rewritten as text, which `decode` then says."""
    return MAGIC[:4] in data[: len(MAGIC)]


def decode(data: bytes) -> tuple[Program, int | None]:
    """The program and its `max_sms`, with every field of the right type."""
    text, blobs = _split(data)
    try:
        contents = _Reader(blobs).read(json.loads(text.decode()), _Contents, "the file")
    except (ValueError, RecursionError) as error:
        raise Error(f"the kernel file is damaged: {error}") from None
    return contents.program, contents.max_sms


def _split(data: bytes) -> tuple[bytes, bytes]:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise Error(f"expected the bytes of a kernel file, found {type(data).__name__}")
    data = bytes(data)
    if not data:
        raise Error("the kernel file is empty")
    if not MAGIC.startswith(data[: len(MAGIC)]):
        if is_kernel_file(data):
            raise Error(
                "the kernel file is damaged, as by a change of line endings or encoding; "
                "copy it as binary data"
            )
        raise Error("not a gemmc kernel file; Kernel.save and gemm-opt --emit=kernel write those")
    if len(data) > MAX_BYTES:
        raise Error(f"the kernel file is larger than the limit of {MAX_BYTES // 2**20} MiB")
    if len(data) < HEADER.size:
        raise Error(f"the kernel file is truncated: its header alone needs {HEADER.size} bytes")
    _, version, text_size, blob_size, checksum = HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise Error(
            f"the kernel file has format version {version}, and this gemmc reads versions "
            f"1 to {VERSION}; upgrade gemmc or compile the kernel again"
        )
    size = HEADER.size + text_size + blob_size
    if len(data) != size:
        fault = "truncated" if len(data) < size else "damaged"
        raise Error(f"the kernel file is {fault}: it has {len(data)} bytes and should have {size}")
    body = data[HEADER.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise Error("the kernel file is damaged: its checksum does not match")
    return body[:text_size], body[text_size:]


def _to_json(value: Any, blobs: bytearray) -> Any:
    if isinstance(value, (tuple, list)):
        return [_to_json(item, blobs) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    kinds = [kind for kind, cls in _KINDS.items() if type(value) is cls]
    record: dict[str, Any] = {"kind": kinds[0]} if kinds else {}
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        if field.name in _BLOB_FIELDS and item is not None:
            blob = item.encode() if isinstance(item, str) else item
            record[field.name] = [len(blobs), len(blob)]
            blobs += blob
        elif item or field.name not in _FIELDS_OF_VERSION_2:
            record[field.name] = _to_json(item, blobs)
    return record


class _Reader:
    """Turns JSON into dataclasses. It raises ValueError, as the JSON parser does."""

    def __init__(self, blobs: bytes) -> None:
        self._blobs = blobs
        self._unclaimed_bytes = len(blobs)

    def read(self, value: Any, wanted: Any, where: str) -> Any:
        origin, members = typing.get_origin(wanted), typing.get_args(wanted)
        if origin in (types.UnionType, typing.Union):
            return self._read_union(value, members, where)
        if origin is tuple and isinstance(value, list):
            members = members[:1] * len(value) if members[-1] is ... else members
            if len(members) == len(value):
                return tuple(self.read(*pair, where) for pair in zip(value, members, strict=True))
        elif origin is dict and isinstance(value, dict):
            return _with_tuples(value, _MAX_NESTING)
        elif dataclasses.is_dataclass(wanted) and isinstance(value, dict):
            return self._read_record(value, wanted, where)
        elif type(value) is wanted:
            return value
        raise ValueError(f"{where} holds the wrong kind of value")

    def _read_union(self, value: Any, members: tuple[Any, ...], where: str) -> Any:
        if type(None) in members:
            return None if value is None else self.read(value, members[0], where)
        kind = value.pop("kind", None) if isinstance(value, dict) else None
        if not isinstance(kind, str) or kind not in _KINDS:
            raise ValueError(f"{where} has no known kind")
        return self.read(value, _KINDS[kind], where)

    def _read_record(self, record: dict[str, Any], cls: Any, where: str) -> Any:
        hints = _field_types(cls)
        required = {f.name for f in dataclasses.fields(cls) if f.default is dataclasses.MISSING}
        # A field from a later release may change the meaning, so it is never skipped.
        if odd := (record.keys() - hints.keys()) | (required - record.keys()):
            raise ValueError(f"{where} has the missing or unknown field {min(odd)!r}")
        fields = {}
        for name, value in record.items():
            if name in _BLOB_FIELDS and value is not None:
                blob = self._read_blob(value, name)
                value = blob.decode() if hints[name] is str else blob
            fields[name] = self.read(value, hints[name], repr(name))
        return cls(**fields)

    def _read_blob(self, reference: Any, name: str) -> bytes:
        offset, size = self.read(reference, tuple[int, int], repr(name))
        # Blobs share no bytes, so a small file cannot unpack into a great deal of memory.
        self._unclaimed_bytes -= size
        if min(offset, size, self._unclaimed_bytes) < 0 or offset + size > len(self._blobs):
            raise ValueError(f"{name!r} lies outside the blobs")
        return self._blobs[offset : offset + size]


@functools.cache
def _field_types(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


def _with_tuples(value: Any, depth_left: int) -> Any:
    """JSON has no tuples, and a config that was saved must equal the one that is loaded."""
    if depth_left == 0:
        raise ValueError(f"a config nests deeper than {_MAX_NESTING}")
    if isinstance(value, dict):
        return {key: _with_tuples(item, depth_left - 1) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(_with_tuples(item, depth_left - 1) for item in value)
    return value
