"""Cuts a text table into blocks of whole rows, each of which can be read by itself."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from stagewise.cli.layout import Layout

_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class TextBlock:
    """Some rows of a file, by their first byte and their size."""

    path: Path
    layout: Layout
    start: int
    size: int

    def read(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        """Return the text of some columns, or of all, with a row for each that is blank too."""
        layout = self.layout
        schema = {name or f"\0{at}": pl.String for at, name in enumerate(layout.names)}
        # Polars takes the first row for a model of the others, so it is given a full one.
        model = layout.separator.join("x" * len(schema)) + layout.line_end
        with self.path.open("rb") as file:
            file.seek(self.start)
            text = model.encode() + file.read(self.size)
        options = {"separator": layout.separator, "eol_char": layout.line_end}
        frame = pl.scan_csv(text, has_header=False, schema=schema, **options)  # type: ignore[arg-type]
        return (frame if names is None else frame.select(pl.selectors.by_name(names))).collect()[1:]


def whole_block(path: Path, layout: Layout) -> TextBlock:
    """Return all the rows below the header."""
    start = _find_body(path, layout)
    return TextBlock(path, layout, start, max(0, path.stat().st_size - start))


def cut_blocks(path: Path, layout: Layout, size: int) -> Iterator[TextBlock]:
    """Yield the rows below the header, in blocks of about so many bytes."""
    end, start = layout.line_end.encode(), _find_body(path, layout)
    with path.open("rb") as file:
        file.seek(start)
        length, n_quotes, text = 0, 0, bytearray(size)
        while n_read := file.readinto(text):
            del text[n_read:]
            length += len(text)
            n_quotes += text.count(b'"') if b'"' in text else 0  # Looking is quicker than counting.
            if len(text) == size and (cut := _last_row_end(text, end, n_quotes)):
                yield TextBlock(path, layout, start, length - len(text) + cut)
                start += length - len(text) + cut
                length = len(text) - cut
        if length:
            yield TextBlock(path, layout, start, length)


def read_ahead(blocks: Iterable[TextBlock]) -> Iterator[tuple[TextBlock, pl.DataFrame]]:
    """Yield each block with its text. Reading uses one core, so the next is read meanwhile."""
    reads = ((block, block.read()) for block in blocks)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, reads, None)
        while (found := coming.result()) is not None:
            coming = pool.submit(next, reads, None)
            yield found


def is_filled(rows: pl.DataFrame) -> pl.Series:
    """Say which rows are not blank. In a single column, a blank row is a missing value."""
    filled = pl.repeat(rows.width == 1, len(rows), eager=True)
    for column in rows:
        if filled.all():
            break
        filled |= column.str.contains(r"\S").fill_null(False)
    return filled


def _find_body(path: Path, layout: Layout) -> int:
    head, end = b"", layout.line_end.encode()
    with path.open("rb") as file:
        while head.count(end) < layout.header_end and (more := file.read(_HEAD_BYTES)):
            head += more
    return sum(len(line) + 1 for line in head.split(end)[: layout.header_end])


def _last_row_end(text: bytearray, end: bytes, n_quotes: int) -> int:
    """Return the place after the last line end outside quotes, given all the quotes so far."""
    stop = len(text)
    while (place := text.rfind(end, 0, stop)) >= 0:
        n_quotes -= text.count(b'"', place, stop)
        if not n_quotes % 2:
            return place + 1
        stop = place
    return 0
