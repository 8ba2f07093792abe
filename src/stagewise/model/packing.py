"""Arrays as JSON values, compressed without loss.

The steps are Parquet's: dictionary or delta encoding, a byte stream split, and then DEFLATE.
"""

import base64
import zlib
from typing import Any

import numpy as np

from stagewise.jit import Array
from stagewise.model.validation import require
from stagewise.params.limits import MAX_FILE_BYTES

_TYPES = "bool", "int32", "int64", "uint32", "uint64", "float64"
_FEWEST_TO_COMPRESS, _LEAST_REPEATS = 16, 2


def pack(array: Array) -> dict[str, Any]:
    """Return a flattened `array` in a form from which `unpack` gives back every bit."""
    stored = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel()
    entry, words = {"type": array.dtype.name}, stored.view(f"<u{array.itemsize}")
    if len(words) < _FEWEST_TO_COMPRESS:
        return entry | {"base64": base64.b64encode(words.data).decode()}
    if not (stored[1:] < stored[:-1]).any():
        return entry | _compress(np.diff(words, prepend=words.dtype.type(0)), is_delta=True)
    if array.itemsize == 1 or _LEAST_REPEATS * _count_distinct(words) > len(words):
        return entry | _compress(words)
    distinct, codes = np.unique(words, return_inverse=True)  # By bits, which tell 0 from -0.
    order = np.argsort(distinct.view(stored.dtype), kind="stable")
    values = distinct[order].view(stored.dtype)
    return entry | {"dictionary": pack(values), **_compress(order.argsort().astype("<u4")[codes])}


def unpack(entry: dict[str, Any], expected: type | None = None) -> Array:
    """Undo `pack`. Raise a ValueError if `entry` is damaged, or not of the `expected` type."""
    allowed = _TYPES if expected is None else [np.dtype(expected).name]
    require(entry["type"] in allowed, f"an array has the type {entry['type']!r}")
    stored = np.dtype(np.uint8 if entry["type"] == "bool" else entry["type"]).newbyteorder("<")
    if "base64" in entry:
        values = np.frombuffer(base64.b64decode(entry["base64"]), stored)
    elif "dictionary" in entry:
        values = unpack(entry["dictionary"], np.dtype(entry["type"]).type)[_inflate(entry, 4)]
    else:
        values = _inflate(entry, stored.itemsize).view(stored)
    return values.astype(entry["type"])


def count_unpacked_bytes(value: Any) -> int:
    """Return how much memory the compressed arrays within a JSON `value` say that they need."""
    if isinstance(value, list):
        return sum(count_unpacked_bytes(one) for one in value if isinstance(one, dict | list))
    if not isinstance(value, dict):
        return 0
    is_array = "zlib" in value and value.get("type") in _TYPES and type(value.get("length")) is int
    own = max(value["length"], 0) * np.dtype(value["type"]).itemsize if is_array else 0
    return own + count_unpacked_bytes(list(value.values()))


def _count_distinct(words: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(words))))


def _compress(words: Array, is_delta: bool = False) -> dict[str, Any]:
    # Every word's first byte, then every second one, and so on: bytes of one rank are alike.
    planes = words.view(np.uint8).reshape(len(words), -1).T.tobytes()
    # Short matches in noise cost more than they save, and this strategy skips them.
    compressor = zlib.compressobj(strategy=zlib.Z_FILTERED)
    text = base64.b64encode(compressor.compress(planes) + compressor.flush()).decode()
    return {"length": len(words), "zlib": text} | ({"delta": True} if is_delta else {})


def _inflate(entry: dict[str, Any], width: int) -> Array:
    """Return the words, of `width` bytes, without inflating more than the `entry` declares."""
    length, inflater = entry["length"], zlib.decompressobj()
    require(type(length) is int and 0 < length <= MAX_FILE_BYTES, "an array's length is wrong")
    try:
        planes = inflater.decompress(base64.b64decode(entry["zlib"]), length * width + 1)
    except zlib.error as error:
        raise ValueError(f"an array is damaged ({error})") from error
    require(inflater.eof and len(planes) == length * width, "an array's length is wrong")
    by_word = np.stack(list(np.frombuffer(planes, np.uint8).reshape(width, length)), axis=1)
    words = by_word.view(f"<u{width}").ravel()
    return words.cumsum(dtype=words.dtype) if entry.get("delta") else words
