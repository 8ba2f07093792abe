"""The envelope of a model file: JSON with a format name, a version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

from stagewise.files import FilePath, replacing
from stagewise.model.packing import count_unpacked_bytes
from stagewise.params.limits import MAX_FILE_BYTES, require_within

FORMAT, VERSION = "stagewise-model", 4
_OLDEST_VERSION = 3


def write_file(path: FilePath, content: dict[str, Any]) -> None:
    """Write `content` in its envelope, atomically."""
    pieces = _wrap(content)
    size = max(sum(map(len, pieces)), count_unpacked_bytes(content))
    advice = "It could not be loaded. Fit a smaller model, or pickle this one."
    require_within(size, MAX_FILE_BYTES, "The model takes {} bytes", advice)
    with replacing(path) as stream:
        stream.writelines(pieces)


def measure_file(content: dict[str, Any]) -> int:
    """Return how many bytes `write_file` would write."""
    return sum(map(len, _wrap(content)))


def read_file(path: FilePath) -> tuple[Any, int]:
    """Return a file's content and version, if it is a whole and unchanged model."""
    with Path(path).open("rb") as stream:
        start = stream.read(64)
        if not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            raise ValueError(f"{path} is not a stagewise model: it is not a JSON object.")
        require_within(Path(path).stat().st_size, MAX_FILE_BYTES, f"{path} has {{}} bytes")
        data = start + stream.read()
    try:
        envelope = json.loads(data)
        text = _canonical(envelope.get("content"))
        n_unpacked = count_unpacked_bytes(envelope.get("content"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}.") from error
    if envelope.get("format") != FORMAT:
        raise ValueError(f"{path} is JSON, but not a stagewise model.")
    require_readable(envelope.get("version"), str(path))
    if envelope.get("checksum") != _checksum(text):
        raise ValueError(f"{path} was edited or damaged: its checksum does not match.")
    require_within(n_unpacked, MAX_FILE_BYTES, f"The arrays in {path} would take {{}} bytes")
    return envelope["content"], envelope["version"]


def require_readable(version: Any, subject: str) -> None:
    """Raise a ValueError about some `subject` unless this release reads its format `version`."""
    if version in range(1, _OLDEST_VERSION):
        raise ValueError(
            f"{subject} has format version {version}, from before the first release. "
            f"This stagewise reads versions {_OLDEST_VERSION} to {VERSION}. Fit the model again."
        )
    if version not in range(_OLDEST_VERSION, VERSION + 1):
        raise ValueError(
            f"{subject} has format version {version!r}, but this stagewise reads "
            f"versions up to {VERSION}. Upgrade stagewise."
        )


def _wrap(content: dict[str, Any]) -> tuple[bytes, ...]:
    text = _canonical(content)
    head = json.dumps({"format": FORMAT, "version": VERSION, "checksum": _checksum(text)})
    return head[:-1].encode(), b',\n"content": ', text, b"}\n"


def _canonical(content: Any) -> bytes:
    """Spell the content one way, so that line ends and indentation do not change the checksum."""
    return json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def _checksum(text: bytes) -> str:
    return "sha256:" + hashlib.sha256(text).hexdigest()
