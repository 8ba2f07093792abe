"""What the pictures share: axes, colours, the names of outputs, and the drawing of users' text.

Text from a user goes through `stagewise.names.shorten`, and is drawn with `literal`.
"""

import warnings
from collections.abc import Hashable
from functools import cache
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from sklearn.base import is_classifier, is_regressor

from stagewise.data.source import listed
from stagewise.estimators.fitted import FittedEstimator
from stagewise.jit import Array
from stagewise.model.fitted import name_outputs
from stagewise.names import shorten

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, ORANGE, GREEN, PINK = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
COLOURS = (BLUE, ORANGE, GREEN, PINK, "#e69f00", "#56b4e9", "#000000")
INK, GREY, PALE, FAINT = "#222222", "#767676", "#b8b8b8", "#e4e4e4"
SEQUENTIAL, DIVERGING = "Blues", "RdBu_r"
SIZE, SQUARE, SHARES = (6.4, 4.0), (5.0, 4.4), (-0.02, 1.02)
SLANT: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
GUIDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1, "zorder": 1}
"""The style of a line to compare with."""

_PLACEHOLDERS = "Last Resort High-Efficiency"
"""Matplotlib's font with a box for every script. It warns of its use unless it is asked for."""


def open_axes(ax: Axes | None, size: tuple[float, float] = SIZE, grid: str = "") -> Axes:
    """Style `ax`, or new axes of `size` inches, with grid lines for "x", "y" or "xy"."""
    if ax is None:
        from matplotlib import pyplot  # It chooses a back end, which given axes do not need.

        ax = pyplot.figure(figsize=size, layout="constrained").add_subplot()
    elif isinstance(ax.figure, FittingFigure):
        ax.figure.set_size_inches(size)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(color=GREY)
    ax.set_axisbelow(True)
    for name in grid:
        getattr(ax, f"{name}axis").grid(True, color=FAINT, linewidth=0.8)
    return ax


def name_lines(ax: Axes, names: list[str]) -> None:
    """Label the heights 0, 1, 2 and so on, from the top down."""
    ax.set_yticks(range(len(names)), names, **literal(*names))
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def note_omission(ax: Axes, note: str) -> None:
    """Say above a picture what it leaves out."""
    ax.set_title(note, loc="right", color=GREY, fontsize="small")


def add_legend(ax: Axes, place: Any = "best", n_columns: int = 1) -> Axes:
    """Name what is drawn, with any user's text as it is."""
    for text in ax.legend(
        loc=place, ncols=n_columns, fontsize="small", edgecolor="none"
    ).get_texts():
        text.set(**literal(text.get_text()))
    return ax


def show_percent(ax: Axes, axes: str) -> Axes:
    """Label the shares along "x", "y" or "xy" as percentages."""
    for name in axes:
        getattr(ax, f"{name}axis").set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    return ax


class FittingFigure(Figure):
    """A figure outside pyplot, which takes the size that the picture drawn on it asks for."""


def literal(*texts: str) -> dict[str, Any]:
    """Return the properties that draw `texts` as they are: never as TeX, and in any script."""
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    lacking = {letter for letter in "".join(texts) if not usual.get_char_index(ord(letter))}
    others, undrawable = _find_families(frozenset(lacking - {"\n"}))
    for letter in undrawable:  # Before 3.11 Matplotlib has no placeholders, and warns of each box.
        warnings.filterwarnings("ignore", f"Glyph {ord(letter)} .* missing from", UserWarning)
    families = [*mpl.rcParams["font.family"], *others]
    return {"parse_math": False, "usetex": False, "fontfamily": families}


@cache
def _find_families(letters: frozenset[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return installed font families that between them have the letters, and any that none has."""
    families, lacking = [], set(letters)
    for font in sorted(font_manager.fontManager.ttflist, key=_preference):
        if lacking and font.style == "normal" and font.weight in (400, 500):
            face = FT2Font(font.fname)
            if found := {letter for letter in lacking if face.get_char_index(ord(letter))}:
                families.append(font.name)
                lacking -= found
    return tuple(families), frozenset(lacking)


def _preference(font: font_manager.FontEntry) -> tuple[bool, bool, bool, str]:
    return font.name == _PLACEHOLDERS, font.weight != 400, "Sans" not in font.name, font.name


def list_outputs(model: FittedEstimator, target: Hashable | None) -> list[Any]:
    """Return the outputs' labels, if they have any. A `target` must be one of them."""
    classes = [] if model._model.classes is None else model._model.classes.tolist()
    labels = name_outputs(model._model).names or classes[-1:]
    if target is not None and target not in labels:
        choice = f"The model scores {listed(labels)}." if labels else "The model has no classes."
        raise ValueError(f"target={target!r} cannot be drawn. {choice}")
    return labels


def choose_output(model: FittedEstimator, target: Hashable | None, ranks: Array) -> tuple[int, str]:
    """Return the output of `target`, or else of the highest rank, and words for its raw score."""
    labels = list_outputs(model, target)
    output = int(ranks.argmax()) if target is None else labels.index(target)
    words = describe_values(model, "raw", shorten(labels, 24)[output : output + 1])
    return output, words.replace("\n", " ")


def describe_values(model: FittedEstimator, scale: str, classes: list[str]) -> str:
    """Say what the values on a scale are, for the outputs with these labels."""
    names, link = model._model.target_names, model._loss.link
    name, kind = names[0] if len(names) == 1 else None, name_outputs(model._model).kind or "class"
    if scale == "relativity":
        odds = "odds" if is_classifier(model) else None
        what = odds or {"cox": "hazard", "aft": "time"}.get(model.params_["loss"], "prediction")
        subject = f",\n{kind} {classes[0]}" if len(classes) == 1 else ""
        return f"relativity ({what} over a typical row's){subject}"
    if not is_classifier(model):
        if not is_regressor(model):
            return "raw score" if scale == "raw" else "prediction"
        what = f"predicted {shorten([name], 28)[0]}" if name else "prediction"
        what = f"log of {what}" if scale == "raw" and link.is_log_mean else what
        return what + (f",\n{kind} {classes[0]}" if len(classes) == 1 else "")
    is_odds = link.is_multinomial and (kind == "label" or model.forest_.n_outputs == 1)
    what = "probability" if scale != "raw" else "log-odds" if is_odds else "score"
    if len(classes) > 1:
        return what
    subject = f"{shorten([name], 16)[0]} = " if name else f"{kind} "
    space = " " if len(subject + classes[0]) < 20 else "\n"
    return f"{what}{space}of {subject}{classes[0]}"
