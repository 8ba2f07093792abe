"""The files that a command writes, which are checked before any work."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from stagewise.cli.parquet import SUFFIXES
from stagewise.files import replacing


def require_other_file(out: Path | None, *inputs: Path) -> None:
    """Refuse an output that cannot be written or would destroy an input."""
    if out is None or (out.exists() and not out.is_file()):
        return
    folder = out.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"Cannot write {out}: there is no folder {out.parent}.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {out}: the folder {folder} is read-only.")
    is_part = out.suffix.lower() in SUFFIXES and any(
        map(out.resolve().is_relative_to, map(Path.resolve, inputs))
    )
    if out.is_file() and (is_part or any(map(out.samefile, inputs))):
        raise ValueError(f"Writing {out} would overwrite an input. Choose another name.")


def require_text_output(what: str, out: Path | None, *inputs: Path) -> None:
    """Do the same, and refuse a name that belies a text file."""
    require_other_file(out, *inputs)
    if out is not None and out.suffix.lower() in (*SUFFIXES, ".xlsx", ".json"):
        raise ValueError(
            f"{what} are written as text. Name the file .csv or .tsv, not {out.suffix}."
        )


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Open a file, which is replaced only once all is written, or else standard output."""
    with contextlib.nullcontext(sys.stdout.buffer) if path is None else replacing(path) as stream:
        yield stream
