"""Lays a report's tables out as text for a terminal, and as HTML for a notebook or a page."""

import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from numbers import Integral
from typing import Any

from stagewise.names import display_width, one_line

_NOTE_WIDTH = 88


@dataclass(frozen=True)
class Section:
    """A titled table, each of whose rows starts with its name."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | float]]
    notes: Sequence[str] = ()

    def to_text(self) -> str:
        """Return the table in aligned columns."""
        rows = [[spell(cell) for cell in row] for row in (self.header, *self.rows) if row]
        widths = [max(map(display_width, column)) for column in zip(*rows, strict=True)]
        lines = [one_line(self.title)]
        for name, *cells in rows:
            padded = (_gap(cell, size) + cell for cell, size in zip(cells, widths[1:], strict=True))
            lines.append("  ".join(["", name + _gap(name, widths[0]), *padded]).rstrip())
        for note in self.notes:
            lines.append(textwrap.indent(textwrap.fill(one_line(note), _NOTE_WIDTH), "  "))
        return "\n".join(lines)

    def to_html(self) -> str:
        """Return the table as HTML, with all its text escaped."""
        header = "".join(_element('th scope="col"', cell) for cell in self.header)
        rows = ""
        for name, *cells in self.rows:
            heading = _element('th scope="row" style="text-align:left"', name)
            rows += f"<tr>{heading}{''.join(_element('td', cell) for cell in cells)}</tr>"
        head = f"<thead><tr>{header}</tr></thead>" if header else ""
        notes = "".join(_element("p", note) for note in self.notes)
        table = f"<table>{head}<tbody>{rows}</tbody></table>"
        content = _element("h4", self.title) + table + notes
        # The classes stop MathJax, in Jupyter, from reading the text between two $ as TeX.
        return f'<section class="tex2jax_ignore mathjax_ignore">{content}</section>'


class Report(ABC):
    """Numbers, held as attributes, that print as tables."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """Return the tables to print."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the numbers by name, as plain Python values."""

    def __repr__(self) -> str:
        return "\n\n".join(section.to_text() for section in self.sections())

    def _repr_html_(self) -> str:
        return "\n".join(section.to_html() for section in self.sections())


def spell(value: str | float) -> str:
    """Write a cell: a count in full, and another number to four decimals or significant digits."""
    if isinstance(value, str):
        return one_line(value)
    if isinstance(value, Integral):
        return f"{value:,}"
    if math.isnan(value):
        return "undefined"
    if value and not 1e-3 <= abs(value) < 1e12:
        return f"{value:.3e}"
    return f"{value:,.4f}" if abs(value) < 1000 else f"{value:,.1f}"


def spell_interval(ends: tuple[float, float]) -> str:
    """Write both `ends`, or that they are undefined."""
    if math.isnan(ends[0]):
        return "undefined"
    is_plain = 1e-3 <= max(map(abs, ends)) < 1  # Then an end near zero needs no exponent.
    return " to ".join(f"{end:.4f}" if is_plain else spell(end) for end in ends)


def spell_amount(total: float) -> str:
    """Write a total: in full if it is whole or large, and otherwise to about three digits."""
    if not math.isfinite(total) or abs(total) >= 1e15:
        return spell(total)
    if total == round(total) or abs(total) >= 1000:
        return f"{total:,.0f}"
    return f"{total:.1f}" if abs(total) >= 1 else f"{total:.3g}"


def percent(share: float, decimals: int = 1) -> str:
    """Write a `share` as a percentage, with more `decimals` where it is small."""
    if math.isnan(share):
        return "undefined"
    return f"{100 * share:.2g}%" if 0 < share < 0.01 else f"{share:.{decimals}%}"


def count_rows(n_rows: int, is_weighted: bool) -> str:
    """Say how many rows were measured."""
    return f"{n_rows:,} {'weighted ' * is_weighted}row{'s' * (n_rows != 1)}"


def _gap(text: str, width: int) -> str:
    return " " * (width - display_width(text))


def _element(opening: str, content: str | float) -> str:
    return f"<{opening}>{escape(spell(content))}</{opening.partition(' ')[0]}>"
