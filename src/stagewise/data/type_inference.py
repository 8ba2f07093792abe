"""Type inference: the format of each text column, whether it is in a frame, a dict or a file.

A table may come in parts, so each part of a column is first boiled down to `Evidence`: a few cells
that rule out whatever the whole part rules out. The formats are then decided from those cells.
Where two readings fit, or only stray cells keep a column from having a type, nothing is guessed.
"""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.cell_formats import (
    CURRENCIES,
    MISSING_WORDS,
    BooleanFormat,
    CellFormat,
    DateFormat,
    NumberFormat,
    Parsed,
    TableFormat,
    TextFormat,
    TimeFormat,
    ValueFormat,
    find_date_formats,
    find_unit,
)
from stagewise.data.schema_inference import is_named_like_id
from stagewise.data.values import Values
from stagewise.jit import Array

N_EXAMPLES = 44
"""The distinct cells that are kept of those that fit a format, and of those that do not."""
_MOST_EXAMPLES, _LONGEST_CELL = 500, 400
_MOST_LEVELS, _MOST_CLASSES, _FEWEST_REPEATS = 20, 10, 5
_CODES_COUNTED, _LEAST_ROWS_PER_CODE, _ODD_MULTIPLIER = 1024, 1.5, 0x2545F4914F6CDD1D
_BARE_NUMBER = re.compile(r"-?\d{1,18}")
_MAY_HAVE_TYPE = re.compile(
    r"(?im)^(?:[^\w\n]*(?:(?:R|US)[$] ?|(?:USD|EUR|GBP|CHF) ?)?\d"
    r"|[a-z]{3}, \d|[a-z, ]{3,21}[ -](?:\d\d?,? )?\d{4}"  # A weekday or a month.
    r"|(?:true|false|\W?inf|\W?infinity)$)"
)
_DIGIT_CODE = re.compile(r"(?m)^(?:0\d+|\d{21,})$")
_PLAIN_LINES = re.compile(r"(?:-?\d+(?:\.\d+)?(?:\n|\Z))++")
_FRACTION = re.compile(r"(?m)^[+-]?\d*[.,]\d+$")
_LETTER_CODE = re.compile(r"(?=.*\d)(?=.*[A-Z])[A-Z\d][A-Z\d./_-]*")
_GROUPED = {".": re.compile(r"\d,\d"), ",": re.compile(r"\d\.\d")}
_USUAL_MARKS = {",": ".", ";": ","}
"""The decimal mark that goes with a file's separator."""


@dataclass(eq=False)
class StrayCellError(ValueError):
    """A `cell` is not of its column's `kind`, like `count` of its cells in all."""

    column: Hashable
    cell: str
    kind: str
    count: int
    may_be_text: bool

    def describe(self, where: str = "") -> str:
        """Say what is wrong. `where` may place the cell, as in " on line 5"."""
        more = f" (and {self.count - 1:,} more cells are not)" if self.count > 1 else ""
        return (
            f"Column {self.column!r} holds {self.kind}, but {self.cell!r}{where} is not one{more}."
        )

    def __str__(self) -> str:
        more = ", or list the column in categorical_features if it is text" * self.may_be_text
        return f"{self.describe()} Mend it, or replace it with None if it means missing{more}."


@dataclass(eq=False)
class AmbiguousCellError(ValueError):
    """Two `formats` give a `cell` different values."""

    column: Hashable
    cell: str
    formats: tuple[ValueFormat, ValueFormat]

    def describe(self, where: str = "") -> str:
        """Say what is wrong. `where` may place the cell, as in " on line 5"."""
        values = [one.parse([self.cell]).values.item() for one in self.formats]
        if isinstance(self.formats[0], DateFormat):
            values = [np.datetime64(int(value), "us").astype("M8[D]") for value in values]
        return (
            f"Column {self.column!r} is ambiguous: {self.cell!r}{where} may be {values[0]} or "
            f"{values[1]}."
        )

    def __str__(self) -> str:
        if isinstance(self.formats[0], DateFormat):
            way = "as 2030-12-31, or convert it, as with pd.to_datetime(column, format=...)"
        else:
            way = "as 1234.5, or convert it to numbers"
        return f"{self.describe()} Spell the column {way}."


@dataclass(frozen=True)
class Evidence:
    """What some rows of a text column show of its format."""

    examples: tuple[str, ...] = ()
    """Distinct cells, none of which is missing."""
    n_present: int = 0
    n_fitting: Counter[ValueFormat] = field(default_factory=Counter)
    """The rows that fit each format, estimated for those that plainly lose to another."""
    code_counts: Counter[int] | None = field(default_factory=Counter)
    """If every cell is a bare whole number: the rows of those with the lowest hashes, by hash."""

    @property
    def may_have_type(self) -> bool:
        return not self.examples or self.n_fitting.total() > 0


class Examined(NamedTuple):
    """`Evidence`, and the cells' values in each format that fits them all."""

    evidence: Evidence
    readings: dict[ValueFormat, Values]


@dataclass(frozen=True)
class TypeInference:
    """What is known of a table before its cells are seen. Columns go by name or else position."""

    kinds: Mapping[Hashable, str] = field(default_factory=dict)
    """The columns that a model or the user says are "number", "date", "time" or "category"."""
    fitted: TableFormat = field(default_factory=TableFormat)
    """How a model's training table was read."""
    decimal: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = ()
    separator: str | None = None
    is_text_file: bool = False
    """Whether the table can hold nothing but text. Elsewhere, digits may be text on purpose."""
    targets: Sequence[Hashable] = ()

    def examine(self, name: Hashable, cells: Sequence[str], counts: Array) -> Examined:
        """Look at the distinct `cells` of part of a column, which occur `counts` times each."""
        kind, glance = self.kinds.get(name), self._find_present(_spread(cells))[0]
        if kind == "category":
            return Examined(Evidence(), {})
        if kind is None and glance and not _MAY_HAVE_TYPE.search("\n".join(glance)):
            return Examined(Evidence(tuple(glance), int(counts.sum()), code_counts=None), {})
        present, is_present = self._find_present(cells)
        counts = counts[is_present]
        attempts, shares = self._attempt(name, present)
        n_present = int(counts.sum())
        n_fitting = {one: round(share * n_present) for one, share in shares.items()}
        n_fitting |= {one: int(counts[parsed.fits].sum()) for one, parsed in attempts.items()}
        may_be_codes = kind is None and not self.is_text_file and is_present.all()
        codes = _count_codes(cells, counts) if may_be_codes else None
        evidence = Evidence(_pick_examples(present, attempts), n_present, Counter(n_fitting), codes)
        whole = {one: parsed for one, parsed in attempts.items() if parsed.fits.all()}
        readings = {one: _with_gaps(parsed, is_present, one.kind) for one, parsed in whole.items()}
        return Examined(evidence, readings)

    def merge(self, name: Hashable, first: Evidence, second: Evidence) -> Evidence:
        """Return the evidence of two parts of a column."""
        examples = tuple(dict.fromkeys(first.examples + second.examples))
        if len(examples) > _MOST_EXAMPLES:
            examples = _pick_examples(examples, self._attempt(name, examples)[0])
        codes = None
        if first.code_counts is not None and second.code_counts is not None:
            both = first.code_counts + second.code_counts
            codes = Counter(dict(sorted(both.items())[:_CODES_COUNTED]))
        n_present = first.n_present + second.n_present
        return Evidence(examples, n_present, first.n_fitting + second.n_fitting, codes)

    def decide(
        self, evidence: Mapping[Hashable, Evidence], has_typed_numbers: bool = False
    ) -> dict[Hashable, CellFormat]:
        """Return each text column's format, or raise an error that names a cell.

        `has_typed_numbers` says whether any other column of the table holds numbers.
        """
        codes = {name for name, found in evidence.items() if _are_codes(name, found)}
        others = (name for name in evidence if name not in codes)
        fitting = {name: self._find_fitting(name, evidence[name]) for name in others}
        # Where all numbers come as text, as after `dtype=str`, digits show no such purpose.
        is_all_text = not has_typed_numbers and any(fitting.values())
        for name in codes:
            fitting[name] = self._find_fitting(name, evidence[name]) if is_all_text else {}
        # A column that can only have decimal commas, or only points, speaks for the others.
        marks = {
            mark
            for name, found in fitting.items()
            if len(found) == 1 and (mark := getattr(next(iter(found)), "decimal", None))
            if mark != getattr(self.fitted.columns.get(name), "decimal", None)
        }
        shown = marks.pop() if len(marks) == 1 else None
        formats: dict[Hashable, CellFormat] = dict.fromkeys(evidence, TextFormat())
        for name in filter(fitting.__getitem__, evidence):
            formats[name] = self._choose(name, evidence[name].examples, fitting[name], shown)
        return _share_decimal_mark(formats)

    def parse(self, name: Hashable, cells: Sequence[str], cell_format: ValueFormat) -> Values:
        """Return the values of some `cells`, all of which must be missing or in the format."""
        present, is_present = self._find_present(cells)
        parsed = cell_format.parse(present)
        if len(strays := np.flatnonzero(~parsed.fits)):
            raise StrayCellError(name, present[strays[0]], _describe(cell_format), 1, False)
        return _with_gaps(parsed, is_present, cell_format.kind)

    def _find_present(self, cells: Sequence[str]) -> tuple[list[str], Array]:
        """Return the `cells` that are not missing, stripped, and say which those are."""
        stripped = list(map(str.strip, cells))
        if max(map(len, stripped), default=0) > _LONGEST_CELL:
            stripped = [
                cell[:_LONGEST_CELL] + "…" * (len(cell) > _LONGEST_CELL) for cell in stripped
            ]
        missing = MISSING_WORDS.union(self.missing, self.fitted.missing)
        is_present = ~np.fromiter(map(missing.__contains__, stripped), bool, len(cells))
        return list(itertools.compress(stripped, is_present.tolist())), is_present

    def _list_formats(self, name: Hashable, cells: Sequence[str]) -> list[ValueFormat]:
        """Return the formats that some `cells` of a column might have, the usual ones first."""
        kind, fitted = self.kinds.get(name), self.fitted.columns.get(name)
        if kind in (None, "number") and _PLAIN_LINES.fullmatch("\n".join(cells)):
            return [NumberFormat(mark) for mark in self.decimal or ".,"]  # Which saves time.
        formats: list[ValueFormat] = []
        if kind in (None, "number"):
            unit = getattr(fitted, "unit", "") or find_unit(cells)
            # A model that never saw a unit cannot tell `12k` from `12`.
            is_known = kind is None or unit in (*CURRENCIES, getattr(fitted, "unit", ""))
            units = dict.fromkeys(["", unit] if is_known else [""])
            formats += [NumberFormat(mark, one) for one in units for mark in self.decimal or ".,"]
            formats.append(BooleanFormat())
        if kind in (None, "date"):
            if self.date_format:
                # Any time of day is read by itself.
                day = re.sub(r"[T ,]*%[HI]:.*", "", self.date_format)
                formats += [DateFormat(), DateFormat(day)]
            else:
                formats += [fitted] if isinstance(fitted, DateFormat) else []
                formats += find_date_formats(cells)
        return list(dict.fromkeys(formats + [TimeFormat()] * (kind in (None, "time"))))

    def _attempt(
        self, name: Hashable, cells: Sequence[str]
    ) -> tuple[dict[ValueFormat, Parsed], dict[ValueFormat, float]]:
        """Parse `cells` in the formats that fit most of a sample. Also return each one's share."""
        sample = _spread(cells)
        tried = {one: one.parse(sample) for one in self._list_formats(name, sample)}
        shares = {one: parsed.fits.sum() / (len(sample) or 1) for one, parsed in tried.items()}
        best = [one for one, share in shares.items() if 0 < share == max(shares.values())]
        if len(sample) == len(cells):
            return {one: tried[one] for one in best}, shares
        # Without a point or a comma, the decimal mark makes no difference.
        is_whole = not any(mark in "".join(cells) for mark in ".,")
        attempts: dict[ValueFormat, Parsed] = {}
        for one in best:
            same = replace(one, decimal=".") if is_whole and isinstance(one, NumberFormat) else one
            attempts[one] = attempts[same] if same in attempts else one.parse(cells)
        return attempts, shares

    def _find_fitting(self, name: Hashable, evidence: Evidence) -> dict[ValueFormat, Parsed]:
        """Return the formats that fit a whole column, each with what it makes of the examples."""
        kind, cells = self.kinds.get(name), evidence.examples
        # Plain numbers are no text, even if the user has named another decimal mark.
        is_plain = self.decimal == "," and cells and NumberFormat(".").parse(cells).fits.all()
        if kind == "category" or not (kind or is_plain or evidence.n_fitting.total()):
            return {}
        lines = "\n".join(cells)
        if kind is None and _DIGIT_CODE.search(lines) and not _FRACTION.search(lines):
            return {}
        attempts = {one: one.parse(cells) for one in self._list_formats(name, cells)}
        attempts = attempts or {DateFormat(): DateFormat().parse(cells)}
        if fitting := {one: parsed for one, parsed in attempts.items() if parsed.fits.all()}:
            first, is_target = next(iter(fitting)), name in self.targets
            is_level = kind is None and _are_levels_with_a_suffix(cells, first, is_target)
            return {} if is_level else fitting
        fitted = self.fitted.columns.get(name)
        best = max(attempts, key=lambda one: (evidence.n_fitting[one], one == fitted))
        fits = attempts[best].fits.tolist()
        strays = [cell for cell, is_fit in zip(cells, fits, strict=True) if not is_fit]
        n_strays = max(len(strays), evidence.n_present - evidence.n_fitting[best])
        sizes = n_strays, sum(fits), evidence.n_present - n_strays
        is_measured = best.kind != "number" or bool(_FRACTION.search(lines))
        if kind is None and not is_plain and _is_text(strays, *sizes, is_measured):
            return {}
        raise StrayCellError(name, strays[0], _describe(best), n_strays, kind is None)

    def _choose(
        self,
        name: Hashable,
        cells: Sequence[str],
        fitting: dict[ValueFormat, Parsed],
        shown_mark: str | None,
    ) -> ValueFormat:
        """Choose among the `fitting` formats, given any decimal mark that other columns show."""
        fitted, lines = self.fitted.columns.get(name), "\n".join(cells)
        # Another separator than at the fit is a sign that another program wrote the file.
        is_other_file = self.separator != self.fitted.separator
        usual_mark = _USUAL_MARKS.get(self.separator or "") if is_other_file else None
        mark = getattr(fitted, "decimal", None) or ("." if "," not in lines else None)
        mark = shown_mark or (mark if usual_mark in (None, mark) else None)
        preferred = [
            one
            for one in fitting
            if (one.decimal == mark if isinstance(one, NumberFormat) else one == fitted)
        ]
        first, *others = preferred or fitting
        rivals = {other: fitting[other] for other in others}
        # What was spelt in a way of its own at the fit never changes its meaning unasked.
        if isinstance(fitted, DateFormat) and not self.date_format and first != fitted:
            rivals[fitted] = fitted.parse(cells)
        if isinstance(fitted, NumberFormat) and isinstance(first, NumberFormat):
            is_plain = fitted.decimal != "," and not fitted.has_groups
            if not is_plain and not self.decimal and first.decimal != usual_mark:
                rivals[fitted] = fitted.parse(cells)
        for other, parsed in rivals.items():
            if len(differ := _find_differences(fitting[first], parsed)):
                raise AmbiguousCellError(name, cells[differ[0]], (first, other))
        if not isinstance(first, NumberFormat):
            return first
        if not self.decimal and not re.search(r"\d[.,]|[.,]\d", lines):
            return replace(first, decimal=None)
        return replace(first, has_groups=bool(_GROUPED[first.decimal or "."].search(lines)))


def _spread(cells: Sequence[str]) -> Sequence[str]:
    """Return all of a few cells, or of more a sample at even steps."""
    return cells[:: -(-len(cells) // N_EXAMPLES) or 1]


def _pick_examples(cells: Sequence[str], attempts: Mapping[Any, Parsed]) -> tuple[str, ...]:
    """Return cells that rule out each format, and tell each two apart, if all the `cells` do."""
    if len(cells) <= N_EXAMPLES:
        return tuple(dict.fromkeys(cells))
    places = [
        np.flatnonzero(side)[:N_EXAMPLES]
        for parsed in attempts.values()
        for side in (parsed.fits, ~parsed.fits)
    ]
    places += [_find_differences(*two)[:1] for two in itertools.combinations(attempts.values(), 2)]
    examples = [cells[place] for place in sorted({*itertools.chain(*places)})]
    if any(isinstance(one, NumberFormat) for one in attempts):
        lines = "\n".join(cells)
        fraction = _FRACTION.search(lines) if "." in lines or "," in lines else None
        found = fraction or _DIGIT_CODE.search(lines)
        examples += [found.group()] if found else []
    return tuple(dict.fromkeys([*examples, *_spread(cells)]))


def _count_codes(cells: Sequence[str], counts: Array) -> Counter[int] | None:
    """Return `Evidence.code_counts`. Unlike other samples, those of two parts can be merged."""
    if not all(map(_BARE_NUMBER.fullmatch, cells)):
        return None
    hashes = np.array(list(map(int, cells)), np.int64) * _ODD_MULTIPLIER
    lowest = np.argsort(hashes)[:_CODES_COUNTED]
    return +Counter(dict(zip(hashes[lowest].tolist(), counts[lowest].tolist(), strict=True)))


def _are_codes(name: Hashable, evidence: Evidence) -> bool:
    """Recognise whole numbers that were made text to serve as levels, as with `astype(str)`."""
    if not (counts := evidence.code_counts):
        return False
    return counts.total() >= _LEAST_ROWS_PER_CODE * len(counts) or is_named_like_id(name)


def _find_differences(first: Parsed, second: Parsed) -> Array:
    return np.flatnonzero(first.fits & second.fits & (first.values != second.values))


def _with_gaps(parsed: Parsed, is_present: Array, kind: str) -> Values:
    values = np.zeros(len(is_present), parsed.values.dtype)
    values[is_present] = parsed.values
    return Parsed(values, is_present, parsed.zone).to_values(kind)


def _is_text(
    strays: list[str], n_strays: int, n_distinct: int, n_fitting: int, is_measured: bool
) -> bool:
    """Say whether a column is text, though `n_distinct` cells in `n_fitting` rows have a type.

    `strays` are examples of the `n_strays` cells that have not. `is_measured` says whether those
    with a type are dates or have fractions, which are seldom meant as levels.
    """
    are_few = 4 * len(strays) <= max(4, n_distinct) or 9 * n_strays <= n_fitting
    are_few |= is_measured and n_distinct > _MOST_LEVELS and n_strays < n_fitting
    if not are_few or (n_distinct <= 1 and n_fitting <= n_strays):
        return True
    # Levels such as 0, 1, 2 and 3+ lose nothing as a category.
    has_levels = n_distinct <= _MOST_LEVELS and n_fitting >= 2 * n_distinct
    is_word = any(map(str.isalnum, "".join(strays)))
    if has_levels and is_word and n_strays >= _FEWEST_REPEATS:
        return True
    # Codes such as 250, V57 and E909.
    n_codes = sum(bool(_LETTER_CODE.fullmatch(cell)) for cell in strays)
    return n_codes >= 2 and 2 * n_codes > len(strays) and n_strays >= _FEWEST_REPEATS


def _are_levels_with_a_suffix(
    cells: Sequence[str], cell_format: ValueFormat, is_target: bool
) -> bool:
    """Recognise the likes of `2WD` and `4WD`, beside which `AWD` would be an ordinary level.

    So too a target's few classes, such as `36 months`, which predictions should spell alike.
    """
    unit = getattr(cell_format, "unit", "")
    if is_target and unit not in ("", *CURRENCIES) and len(cells) <= _MOST_CLASSES:
        return True
    if not unit.isupper() or len(cells) > _MOST_LEVELS:
        return False
    return all(re.fullmatch(r"\d+", cell.removesuffix(unit)) for cell in cells)


def _share_decimal_mark(formats: dict[Hashable, CellFormat]) -> dict[Hashable, CellFormat]:
    """Give columns of whole numbers the table's decimal mark, unless that is the plain point."""
    numbers = {name: one for name, one in formats.items() if isinstance(one, NumberFormat)}
    marks = {one.decimal for one in numbers.values()} - {None}
    has_groups = any(one.has_groups for one in numbers.values())
    if len(marks) != 1 or (marks == {"."} and not has_groups):
        return formats
    [mark] = marks
    return formats | {name: replace(one, decimal=mark) for name, one in numbers.items()}


def _describe(cell_format: ValueFormat) -> str:
    unit = getattr(cell_format, "unit", "")
    return f"{cell_format.kind}s" + (f" in {unit!r}" if unit else "")
