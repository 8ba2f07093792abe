"""Rewords the library's errors and warnings for the command line, in flags and not arguments."""

import re
from collections.abc import Iterable
from pathlib import Path

from stagewise.estimators.loading import ESTIMATORS
from stagewise.params.declaration import parameters_of

_TASKS = {kind.__name__: task for task, kind in ESTIMATORS.items()}
_ARGUMENTS = "n_trees max_bytes groups offset exposure coverage positive towards by"
_NAMES = {
    *_ARGUMENTS.split(),
    *(one for kind in ESTIMATORS.values() for one in parameters_of(kind)),
}
_OTHER_WORDS = {
    "X": "the table",
    "y": "the target",
    "sample_weight": "--weight",
    **dict.fromkeys(["X_val", "y_val", "groups_val"], "--validation"),
    **{name: f"--task {task}" for name, task in _TASKS.items()},
}
_PHRASES = {
    r"the validation set \(X_val, y_val\)": "the --validation file",
    r"X_val and y_val": "--validation",
    r"\by_val does not vary": "The --validation file's target does not vary",
    r"Check that groups(_val)?": "Check that --groups",
    r", or for a validation set as groups_val=": "",
    r"\b(leave|Use) (groups|offset|exposure)\b": r"\1 --\2",
    r"\bset warm_start=False": "leave out --warm-start",
    r"Set warm_start=False": "Leave out --warm-start",
    r"Set cv=None": "Leave out --cv",
    r"Call update\b": "Run stagewise update",
    r"Call calibrate\(X, y\) with rows [^,]*, or fit it with": "Fit it with --test-size, with",
    r"\bGradientBoosting\w+\((loss=\S+)\)": r"\1",
    # A sentence that advises calling a function.
    r" (Or|Call|Pass|Use) (?:(?!\. ).)*\w\((?:(?!\. ).)*\.(?= [A-Z]|$)": "",
    r"(GradientBoosting\w+) has no parameter '(\w+)'\..*": r"\2= is not for \1.",
}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = (
    rf"(?<!\w)(?:{_QUOTED})"
    rf"|(?<![\w/\\.-])(?P<word>\w+)(?P<value>=(?:{_QUOTED}|None|True|False)?|(?![\w/\\(-]|\.\w))"
)


def name_flags(message: str, arguments: Iterable[str] = ()) -> str:
    """Return a `message` in terms of flags. Quoted text, and files among `arguments`, stay."""
    for pattern, replacement in _PHRASES.items():
        message = re.sub(pattern, replacement, message)
    files = (Path(one.rpartition("=")[2]) for one in arguments)
    kept = [re.escape(text) for one in files if one.suffix for text in (str(one), one.name)]
    return re.sub("|".join([*kept, _TOKEN]), _reword, message)


def _reword(match: re.Match[str]) -> str:
    word, value, before = match["word"], match["value"], match.string[: match.start()]
    is_first = not before or before.endswith((". ", "file: "))
    if word in _OTHER_WORDS:
        other = _OTHER_WORDS[word]
        return other.capitalize() if is_first and not before.endswith(": ") else other
    # A name such as `loss` is plain English too, unless it has a value or starts a sentence.
    if word not in _NAMES or not (value or is_first or "_" in word or word == "cv"):
        return match[0]
    flag, text = f"--{word.replace('_', '-')}", value[1:].strip("'\"")
    if text in ("None", "True", "False"):
        return f"{flag} {text.lower()}"
    has_more = not text and value and re.match(r"[\w\[{-]", match.string[match.end() :])
    return f"{flag} {text}" if text or has_more else flag
