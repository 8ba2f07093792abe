"""Writes `parameters.md`, `reference.md`, `flags.md` and the end of `other-libraries.md`."""

import inspect
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

import stagewise
from stagewise import plot
from stagewise.cli.main import commands, load_command
from stagewise.drift.comparing import Drift
from stagewise.estimators.loading import ESTIMATORS
from stagewise.estimators.scorecard import Scorecard
from stagewise.evaluation.classification import ClassifierEvaluation
from stagewise.evaluation.confusion import ConfusionReport
from stagewise.evaluation.metrics import OutputsEvaluation
from stagewise.evaluation.ranking import RankerEvaluation
from stagewise.evaluation.regression import RegressorEvaluation
from stagewise.evaluation.survival import SurvivalEvaluation
from stagewise.params.declaration import parameters_of
from stagewise.params.other_libraries import Library, Row, read_libraries
from stagewise.params.settings import AUTOMATIC

_MOST_REPEATS = 4
"""A flag that more commands have is described once."""

_GENERATED_BELOW = "<!-- make_reference.py writes the rest from params/other_libraries.toml. -->\n"

_ATTRIBUTES = {
    "params_": 'The loss, and what every `"auto"` became.',
    "n_estimators_": "The rounds that were fitted.",
    "best_iteration_": "The rounds that prediction uses unless it is given `n_trees`.",
    "train_loss_": "The mean loss on all training rows after each round.",
    "cv_loss_": "The same on the rows that [folds](validation.md) held out, or None.",
    "validation_loss_": "The same on `X_val`, or None.",
    "cv_score_": "The deciding [`scoring`](validation.md#scoring) on the folds, or None.",
    "validation_score_": "The same on `X_val`, or None.",
    "n_features_in_": "The number of columns.",
    "feature_names_in_": "Their names. It is absent unless they are all text.",
    "schema_": "The columns' [kinds, levels and derived inputs](model-format.md#the-schema).",
    "forest_": "The trees, as [plain arrays](model-format.md#the-forest).",
    "classes_": "A classifier's sorted classes. With several labels, it numbers their columns.",
    "last_update_": "What the last [`update`](updating.md) did, or None.",
    "times_": "A survival model's default times for `predict_survival`.",
    "scale_": "A survival model's size of the noise under `aft`, or None.",
}
"""What `fit` sets. Unlike properties, these have no docstrings."""

_MEASURED = "`n_rows`, `is_weighted`, `headline`"
_DETAILS = (
    "[`standard_error`, `interval`](evaluation.md#sampling-error), "
    "[`by`, `by_group`, `has_ordered_groups`](evaluation.md#by-group-or-period)"
)
_METRICS = (
    "`measures` and `estimates` (each metric's label and value), `leading` (the first one's name), "
    "`mean_actual`, `mean_expected`"
)
_REPORTS: dict[type, tuple[str, str]] = {
    RegressorEvaluation: (
        "A regressor's `evaluate`",
        f"{_MEASURED}, [`rmse`, `mae`, `r2`, `loss`, `share_below`, `actual_to_expected`, "
        f"`bands`, `baseline`](evaluation.md#evaluate), {_DETAILS}, {_METRICS}, "
        "`actual_interval` (for `mean_actual`), `has_exposure`",
    ),
    ClassifierEvaluation: (
        "A classifier's `evaluate`",
        "all that a `ConfusionReport` has, `headline`, "
        "[`log_loss`, `auc`, `average_precision`, `ks`, `mean_recall`, `brier`, `gains`, "
        f"`threshold`, `baseline`, `unseen_classes`](evaluation.md#evaluate), {_DETAILS}, "
        f"{_METRICS}, `actual_interval` (for `mean_actual`), `sought` (the class that `gains` "
        "counts), `flagged` (its share of the predictions)",
    ),
    ConfusionReport: (
        "`confusion_report`",
        "`n_rows`, `is_weighted`, [`classes`, `positive`, `table`, `sparse_table`, `accuracy`, "
        "`accuracy_interval`, `no_information_rate`, `accuracy_p_value`, `kappa`, "
        "`mcnemar_p_value`, `sensitivity`, `recall`, `specificity`, `positive_predictive_value`, "
        "`precision`, `negative_predictive_value`, `f1`, `prevalence`, `detection_prevalence`, "
        "`detection_rate`, `balanced_accuracy`, `by_class`](evaluation.md#confusion_report)",
    ),
    RankerEvaluation: (
        "A ranker's `evaluate`",
        f"{_MEASURED}, [`ndcg`, `baseline`, `cutoff`, `gain`, `n_queries`, `n_skipped`]"
        f"(ranking.md#what-is-measured), {_DETAILS}",
    ),
    SurvivalEvaluation: (
        "A survival model's `evaluate`",
        f"{_MEASURED}, `n_events`, "
        f"[`concordance`, `loss`, `baseline`](survival.md#measures), {_DETAILS}, {_METRICS}",
    ),
    OutputsEvaluation: (
        "With several targets, labels or quantiles, `evaluate`",
        f"{_MEASURED}, `by_output`, `baseline`, {_DETAILS}, {_METRICS}, `actual_to_expected`, "
        "and each measure in its table",
    ),
    Drift: (
        "`drift`",
        "`n_rows`, [`drifted`, `psi`, `columns`, `prediction`, `by_output`](drift.md#the-report)",
    ),
    Scorecard: ("`scorecard`", "its lines in [`to_frame()`](explaining.md#scorecards)"),
}
"""What returns each report, and its attributes."""


def render() -> dict[Path, str]:
    """Return each page's text."""
    pages = {"parameters": _parameters_page, "reference": _reference_page, "flags": _flags_page}
    notice = "<!-- Written by make_reference.py from the source. -->\n"
    texts = {
        Path(__file__).with_name(f"{name}.md"): notice + page() for name, page in pages.items()
    }
    path = Path(__file__).with_name("other-libraries.md")
    by_hand = path.read_text(encoding="utf-8").partition(_GENERATED_BELOW)[0]
    sections = (_library_section(*one) for one in read_libraries().items())
    return texts | {path: "\n".join([by_hand + _GENERATED_BELOW, *sections])}


def _library_section(name: str, library: Library) -> str:
    rows = [
        [_spell_theirs(row), row.default, _spell_ours(row.ours), row.note] for row in library.rows
    ]
    return (
        f"## {name}\n\n"
        + _table([name, "Its default", "stagewise", "Difference"], *rows)
        + f"\nThese have no counterpart either: {', '.join(f'`{one}`' for one in library.none)}.\n"
    )


def _spell_theirs(row: Row) -> str:
    first, *others = row.names
    if row.values:
        values = [one if one.lstrip("-").isdigit() else f'"{one}"' for one in row.values]
        return ", ".join(f"`{one}`" for one in [f"{first}={values[0]}", *values[1:]])
    spelling = f"`{row.call}({first}=)`" if row.call else f"`{first}`"
    return spelling + "".join(f" (`{one}`)" for one in others)


def _spell_ours(code: str) -> str:
    return " or ".join(f"`{one}`" for one in code.split(" or ")) if code else "No counterpart"


def _parameters_page() -> str:
    declared = _gather(parameters_of)
    rows = [
        [f"`{name}`{_note(owners)}", f"`{one.default!r}`", one.accepted, one.help]
        for name, variants in declared.items()
        for one, owners in variants.items()
    ]
    automatic = [
        [f"`{name}`", *(f"`{values[name]}`" for values in AUTOMATIC.values())]
        for name in AUTOMATIC["newton"]
        if name != "n_estimators"
    ]
    return (
        "# Parameters\n\n"
        "All are keyword-only. Each is also a flag of `stagewise fit`, such as `--max-depth 4`.\n\n"
        + _table(["Parameter", "Default", "Takes", "Meaning"], *rows)
        + '\n## What `"auto"` becomes\n\n'
        "After a fit, `params_` holds the values that were used. With `newton`, these hold once "
        "`n_estimators` is a number; otherwise [the default model](automatic.md) chooses them. "
        f"The other methods fit {AUTOMATIC['friedman']['n_estimators']} rounds. "
        "[Some losses](losses.md#regression) have values of their own.\n\n"
        + _table(["Parameter", *(f"`{method}`" for method in AUTOMATIC)], *automatic)
    )


def _reference_page() -> str:
    kinds = [_entry(kind.__name__, kind, _split(kind)[0]) for kind in ESTIMATORS.values()]
    others = {name: getattr(stagewise, name) for name in stagewise.__all__}
    parts = [
        "# Python reference\n",
        "Every public name: [estimators](#estimators), their "
        "[methods](#methods-of-every-estimator) and "
        "[attributes](#fitted-attributes), [functions](#functions-and-other-classes), "
        "[reports](#reports) and [pictures](#stagewiseplot). [Parameters](parameters.md) and "
        "[flags](flags.md) have their own pages.\n",
        "## Estimators\n",
        "Beside the methods below, each has scikit-learn's `get_params`, `get_metadata_routing` "
        "and `set_*_request`.\n",
        *kinds,
        *_methods(),
        "## Fitted attributes\n",
        _attributes(),
        "## Functions and other classes\n",
        *(
            _entry(name, thing)
            for name, thing in others.items()
            if thing not in ESTIMATORS.values()
        ),
        "## Reports\n",
        "A report prints as tables, and `to_dict()` returns its numbers as plain Python values. "
        "`n_rows` counts the rows that have weight, and `headline` maps the names of the main "
        "figures to their values. `measures` maps each printed metric's name to its title.\n",
        *(
            _entry(
                kind.__name__, kind, f"{_describe(kind)}\n\n{source} returns it. It has {fields}."
            )
            for kind, (source, fields) in _REPORTS.items()
        ),
        "## `stagewise.plot`\n",
        f"{_describe(plot)} They need the `plot` extra.\n",
        *(_entry(f"plot.{name}", getattr(plot, name)) for name in plot.__all__),
    ]
    return "\n".join(parts)


def _methods() -> list[str]:
    """Return the estimators' methods, under a heading for each set of estimators that has them."""
    groups = defaultdict(list)
    for name, variants in sorted(_gather(lambda kind: _members(kind, callable)).items()):
        for method, owners in variants.items():
            groups[owners].append(_entry(name, method))
    parts = []
    for owners in sorted(groups, key=lambda owners: (-len(owners), owners)):
        whose = f"the {' and the '.join(owners)}" if _note(owners) else "every estimator"
        parts += [f"## Methods of {whose.replace('survival', 'survival model')}\n", *groups[owners]]
    return parts


def _attributes() -> str:
    properties = _gather(lambda kind: _members(kind, inspect.isdatadescriptor))
    texts = _ATTRIBUTES | {name: _describe(next(iter(found))) for name, found in properties.items()}
    return _table(["Name", "Meaning"], *([f"`{name}`", text] for name, text in texts.items()))


def _flags_page() -> str:
    loaded = [load_command(name) for name in commands.commands]
    flags = {one: [flag for flag in one.params if isinstance(flag, click.Option)] for one in loaded}
    uses = Counter(_flag_row(flag) for one in loaded for flag in flags[one])
    parameters, shared = _gather(parameters_of), [row for row in uses if uses[row] > _MOST_REPEATS]
    parts = [
        "# Commands and flags\n",
        "[The command line](command-line.md) shows them in use. `stagewise --version` prints the "
        "version, and `-h` or `--help` after a command lists its flags.\n",
    ]
    for command in loaded:
        arguments = [
            flag.human_readable_name for flag in command.params if flag not in flags[command]
        ]
        parts.append(f"## `{' '.join(['stagewise', str(command.name), *arguments])}`\n")
        parts.append(inspect.cleandoc(command.help or "") + "\n")
        rows = [_flag_row(flag) for flag in flags[command] if flag.name not in parameters]
        if rows:
            parts.append(_table(["Flag", "Meaning"], *(row for row in rows if row not in shared)))
        if usages := [row[0] for row in rows if row in shared]:
            parts.append(f"It also takes [these](#shared-flags): {', '.join(usages)}.\n")
        if usages := [_flag_usage(flag) for flag in flags[command] if flag.name in parameters]:
            parts.append(f"Each [parameter](parameters.md) is a flag too: {', '.join(usages)}.\n")
    return "\n".join([*parts, "## Shared flags\n", _table(["Flag", "Meaning"], *shared)])


def _flag_usage(flag: click.Option) -> str:
    value = "" if flag.is_flag else " " + flag.make_metavar(click.Context(commands))
    return " or ".join(f"`{spelling}{value}`" for spelling in flag.opts)


def _flag_row(flag: click.Option) -> tuple[str, str]:
    text = re.sub(r"--[\w-]+", r"`\g<0>`", flag.help or "") + " Required." * flag.required
    return _flag_usage(flag), text + f" Default: `{flag.default}`." * bool(flag.show_default)


def _gather(find: Callable[[type], Mapping[str, Any]]) -> dict[str, dict[Any, tuple[str, ...]]]:
    """Map each name that an estimator has to its variants, and those to the ones that have them."""
    found: dict[str, dict[Any, tuple[str, ...]]] = defaultdict(lambda: defaultdict(tuple))
    for kind in ESTIMATORS.values():
        for name, variant in find(kind).items():
            found[name][variant] += (kind.__name__.removeprefix("GradientBoosting").lower(),)
    return found


def _note(owners: tuple[str, ...]) -> str:
    return f" ({', '.join(owners)})" * (len(owners) < len(ESTIMATORS))


def _members(kind: type, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """Return a class's public members, but for those that scikit-learn adds."""
    public = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
    return {
        name: member
        for name, member in public.items()
        if is_wanted(member) and getattr(member, "fget", member).__module__.startswith("stagewise")
    }


def _entry(name: str, thing: Any, text: str | None = None) -> str:
    """Return a heading and a description, with the signature unless the text is given."""
    if text is not None:
        return f"### `{name}`\n\n{text}\n"
    parts = [f"### `{name}`", f"`{name}{_signature(thing)}`", _describe(thing)]
    if inspect.isabstract(thing):
        del parts[1]
    if thing is stagewise.Progress:
        parts.append("[Callbacks](saving.md#callbacks-and-checkpoints) describes its fields.")
    for title, method in _members(thing, callable).items() if inspect.isclass(thing) else ():
        parts.append(f"**`{title}{_signature(method)}`** {_describe(method)}")
    return "\n\n".join(parts) + "\n"


def _signature(function: Any) -> inspect.Signature:
    arguments = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [
            argument.replace(annotation=argument.empty)
            for argument in arguments
            if argument.name != "self"
        ]
    )


def _split(thing: Any) -> list[str]:
    """Return a docstring's opening text, and then each section's title and body."""
    return re.split(r"\s*\n\n *(\w+)\n *-+\n", inspect.getdoc(thing) or "")


def _describe(thing: Any) -> str:
    """Turn a docstring in NumPy's style into Markdown."""
    text, *sections = _split(thing)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = re.findall(r"^(\S.*?)(?: : (.*))?$((?:\n .*)*)", textwrap.dedent(body), re.M)
        rows = [[re.sub(r"\w+", r"`\g<0>`", names), *rest] for names, *rest in entries]
        text += "\n\n" + _table([title, "Type", "Meaning"], *rows).rstrip()
    return text


def _table(*rows: Iterable[str]) -> str:
    header, *body = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))


if __name__ == "__main__":
    for path, content in render().items():
        path.write_text(content, encoding="utf-8")
