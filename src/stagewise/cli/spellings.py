"""The ways in which text spells numbers, dates and booleans. A cell that does not fit is null."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import polars as pl

_CURRENCY = r"\s*[$€£¥₹]\s*"
_CLOCK = r"(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))?\s*(?<half>[AaPp][Mm])?"
_ZONE = r"\s*(?<zone>Z|UTC|(?<sign>[+-])(?<hours>\d\d):?(?<minutes>\d\d)?)?"
_MOMENT = rf"^(?<date>.+?)(?:(?:T|,?\s+){_CLOCK}{_ZONE})?$"
_DATE_FORMATS = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(f"%d{mark}%m{mark}{year}" for mark in "/-." for year in ("%Y", "%y")),
    *(f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")),
    *("%y-%m-%d", "%d-%B-%Y", "%d-%B-%y", "%d %B %Y", "%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y"),
)


class Spelling(NamedTuple):
    """One way of spelling one kind of value."""

    kind: str
    flag: str
    """The flag that chooses it over others of its kind."""
    hint: str
    """A pattern that all its values match, which rules it out of most columns at once."""
    read: Callable[[pl.Series], pl.Series]


def read_plain_numbers(texts: pl.Series) -> pl.Series:
    """Read numbers as programs write them, keeping integers exact."""
    for kind in pl.Int64, pl.UInt64:
        if texts.head(20).cast(kind, strict=False).null_count() == texts.head(20).null_count():
            integers = texts.cast(kind, strict=False)
            if integers.null_count() == texts.null_count():
                return integers
    return texts.cast(pl.Float64, strict=False)


def _read_numbers(mark: str, texts: pl.Series) -> pl.Series:
    """Read numbers with a decimal `mark`, and any groups of thousands, currency or percent sign."""
    group = rf"[{',' if mark == '.' else '.'}\s'’]"
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}|\d*"
    bare = texts.str.replace(_CURRENCY, "").str.replace("−", "-").str.replace(r"\s*%$", "")
    bare = bare.str.replace(r"^\((.+)\)$", "-$1").str.replace(r"^(.+)-$", "-$1")
    fits = bare.str.contains(
        rf"^[+-]?(?:(?:{whole})(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?|(?i:inf(inity)?))$"
    )
    plain = bare.str.replace_all(group, "").str.replace(",", ".")
    numbers = read_plain_numbers(pl.select(pl.when(fits).then(plain)).to_series())
    percent = texts.str.ends_with("%")
    return (
        pl.select(pl.when(percent).then(numbers / 100).otherwise(numbers)).to_series()
        if percent.any()
        else numbers
    )


def _read_booleans(texts: pl.Series) -> pl.Series:
    words = {"true": True, "false": False}
    return texts.str.to_lowercase().replace_strict(words, default=None, return_dtype=pl.Boolean)


def _seconds(*fields: tuple[str, int]) -> pl.Expr:
    return pl.sum_horizontal(pl.col(name).cast(pl.Float64) * scale for name, scale in fields)


def _since_midnight() -> pl.Expr:
    hour, half = pl.col("hour").cast(pl.Int64), pl.col("half").str.to_uppercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "PM"))
    return 3600 * hour.fill_null(0) + _seconds(("minute", 60), ("second", 1))


def _read_dates(date_format: str, texts: pl.Series) -> pl.Series:
    parts = texts.str.extract_groups(_MOMENT).struct.unnest()
    ahead = _seconds(("hours", 3600), ("minutes", 60))
    seconds = _since_midnight() - pl.when(pl.col("sign") == "-").then(-ahead).otherwise(ahead)
    day = pl.col("date").str.to_date(date_format, strict=False).cast(pl.Datetime("us"))
    moment = day + pl.duration(microseconds=(1e6 * seconds).round().cast(pl.Int64))
    fits = pl.col("date").str.contains(r"\d{4}" if "%Y" in date_format else "")
    if parts["zone"].is_not_null().any():
        moment, fits = moment.dt.replace_time_zone("UTC"), fits & pl.col("zone").is_not_null()
    return parts.select(pl.when(fits).then(moment)).to_series()


def _read_times(texts: pl.Series) -> pl.Series:
    parts, seconds = texts.str.extract_groups(f"^{_CLOCK}$").struct.unnest(), _since_midnight()
    fits = pl.col("hour").is_not_null() & (seconds < 86_400)
    nanoseconds = pl.when(fits).then((1e6 * seconds).round().cast(pl.Int64) * 1000)
    return parts.select(nanoseconds.cast(pl.Time)).to_series()


def number_spelling(mark: str) -> Spelling:
    """Return the spelling of numbers with a decimal point or comma."""
    return Spelling(
        "number", f"--decimal '{mark}'", r"^[^A-Za-z]*\d|(?i)inf", partial(_read_numbers, mark)
    )


def all_spellings(decimal: str | None, date_format: str | None) -> list[Spelling]:
    """Return the spellings that the user's flags leave open."""
    formats = _DATE_FORMATS if date_format is None else {date_format: 0, _DATE_FORMATS[0]: 0}
    hint = r"\w[-/. ]\w.*[-/. ]\d\d" if date_format is None else r"\d"
    return [
        *map(number_spelling, decimal or ".,"),
        Spelling("number", "", "(?i)^(true|false)$", _read_booleans),
        *(
            Spelling("date", f"--date-format '{one}'", hint, partial(_read_dates, one))
            for one in formats
        ),
        Spelling("time", "", r"^\d+:", _read_times),
    ]
