"""The top of the page: what a reviewer asks of a model, and the answers."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from stagewise.data.source import listed
from stagewise.drift.comparing import Drift
from stagewise.evaluation.printing import count_rows
from stagewise.inspection.bands import spell_bound
from stagewise.losses.squared import SquaredError
from stagewise.model.fitted import (
    IMPORTED,
    RECALIBRATED,
    SCORING,
    THRESHOLD_RULE,
    UPDATES,
    FittedModel,
    name_outputs,
)
from stagewise.report.findings import spell_briefly, state_findings
from stagewise.report.rows import Origin, ReportedRows, count_later, find_range
from stagewise.version import __version__

_MOST_NAMED, _ADDITIVE = 5, "No columns interact."
HEADINGS = {
    Origin.OUT_OF_FOLD: "Out-of-fold results",
    Origin.TRAINING: "Results on the training rows",
    Origin.VALIDATION: "Results on the validation set",
    Origin.LATER: "Results on later rows",
    Origin.HELD_OUT: "Results on held-out rows",
    Origin.SUSPECT: "Results on the rows supplied",
    Origin.UNKNOWN: "Results on the rows supplied",
}
_ORIGINS = {
    Origin.OUT_OF_FOLD: (
        "These are training rows, each scored by a model that was fitted without it. The same "
        "scores chose the number of rounds, so they are a little optimistic."
    ),
    Origin.TRAINING: (
        "These are the training rows, which flatters the model. They do not show how it does on "
        "new rows."
    ),
    Origin.VALIDATION: (
        "These are the validation set. No tree was fitted to them, but they chose the number of "
        "rounds, so the results are a little optimistic."
    ),
    Origin.LATER: "They are held-out rows: all are later than the training period.",
    Origin.HELD_OUT: "They were held out of the fit.",
    Origin.SUSPECT: (
        "Their loss is nearer that of the training rows than of held-out ones, which suggests that "
        "the model was trained on them. If so, these results flatter it."
    ),
    Origin.UNKNOWN: (
        "Whether all were held out of the fit was not stated, and the model keeps no rows to check "
        "that against."
    ),
}
_PLURALS = {"category": "categories", "text": "as text", "ignored": "ignored"}


def answer_questions(
    estimator: Any, rows: ReportedRows, result: Any, drift: Drift | None, note: str | None
) -> dict[str, list[str]]:
    """Return the sentences under each heading of the summary."""
    model = estimator._model
    period = _describe_period(model, rows, rows.kept if rows.positions is None else rows.positions)
    measured = f"{count_rows(result.n_rows, result.is_weighted)}{period}. {_ORIGINS[rows.origin]}"
    if rows.origin is Origin.UNKNOWN and (n_later := count_later(model, rows)):
        measured += f" It cannot have seen the {n_later:,} that are later than its training period."
    answers: dict[str, list[str]] = {
        "Predicts": _describe_target(estimator),
        "Trained on": _describe_training(model, rows),
        "Columns": _describe_columns(estimator),
        "Constraints": _describe_constraints(model),
        "Threshold": _describe_threshold(estimator),
        "Measured on": [measured, note] if note else [measured],
        HEADINGS[rows.origin]: state_findings(result),
        "The fit's own test": _describe_estimate(model),
        "Drift": [] if drift is None else _describe_drift(drift),
        "Version": [_describe_version(model), _describe_size(model)],
    }
    return {heading: lines for heading, lines in answers.items() if lines}


def _describe_target(estimator: Any) -> list[str]:
    model, loss = estimator._model, estimator._loss
    target, (kind, names) = listed(model.target_names, _MOST_NAMED), name_outputs(model)
    target, chance = target or "the target", "probability" if loss.has_probabilities else "score"
    if estimator._task == "ranking":
        line = f"The order of the rows within each query, by {target}."
    elif estimator._task == "survival":
        what = "relative risk" if model.settings["loss"] == "cox" else "median time"
        line = f"The {what} of an event, from the times and events in {target}."
    elif kind == "label":
        line = f"A {chance} for each of {len(names):,} labels: {listed(names, _MOST_NAMED)}."
    elif kind == "class":
        line = f"Which of {len(names):,} classes {target} is: {listed(names)}."
    elif model.classes is not None:
        first, second = model.classes.tolist()
        line = f"The {chance} that {target} is {second!r}, and not {first!r}."
    elif "quantile" in model.settings:
        levels = names or [model.settings["quantile"]]
        line = f"The quantile{'s' * bool(levels[1:])} {listed(levels)} of {target}."
    else:
        fitted_with = model.settings.get("objective", model.settings["loss"])
        line = f"The value of {target}, fitted with the loss {fitted_with!r}."
    known = ["It is in proportion to each row's exposure."] * model.needs_exposure
    known += ["Each row's offset is added to its score."] * model.needs_offset
    if RECALIBRATED in model.settings:
        known.append("The probabilities were recalibrated after the fit.")
    elif getattr(estimator, "class_weight", None) is not None and loss.has_probabilities:
        known.append("Class weights have moved the probabilities away from the true shares.")
    return [" ".join([line, *known])]


def _describe_period(model: FittedModel, rows: ReportedRows, positions: Any) -> str:
    if rows.times is None or (ends := find_range(rows.times, positions)) is None:
        return ""
    position = model.find_time_column()
    assert position is not None
    start, end = (spell_bound(model.schema.column(position), at) for at in ends)
    return f", with {rows.times.name!r} from {start} to {end}"


def _describe_training(model: FittedModel, rows: ReportedRows) -> list[str]:
    if model.training is None:
        return ["The model's file does not record its training rows."]
    period = f", with {found}" if (found := model.training_period()) else ""
    if rows.are_trained_on and len(rows.kept) == model.training.n_rows:
        period = _describe_period(model, rows, rows.kept)
    lines = [f"{count_rows(model.training.n_rows, False)}{period}."]
    if updates := model.settings.get(UPDATES):
        n_rows = sum(one["n_rows"] for one in updates)
        lines.append(
            f"Updates since the first fit: {len(updates):,}, with {n_rows:,} of those rows."
        )
    return lines


def describe_kind(model: FittedModel, position: int) -> str:
    """Say how the column at some `position` is read."""
    column = model.schema.column(position)
    if model.future is not None and position == model.future.column:
        return f"{column.kind}, the time column"
    if column.kind == "ignored":
        return str(column.summary_heading).lower()
    if column.kind != "category":
        return column.kind
    encoded = f", {column.summary_heading.lower()}" if column.summary_heading else ""
    return f"category of {len(column.levels):,} level{'s' * (len(column.levels) != 1)}{encoded}"


def _describe_columns(estimator: Any) -> list[str]:
    counts = Counter(estimator.column_kinds_.values()).most_common()
    kinds = (
        f"{count:,} {kind if count == 1 else _PLURALS.get(kind, kind + 's')}"
        for kind, count in counts
    )
    line = f"{', '.join(kinds)}."
    if leading := [name for name, share in estimator.relative_influence().items() if share][:3]:
        line += f" It relies most on {listed(leading)}."
    if derived := estimator.params_.get("derived_inputs"):
        line += f" It also combines columns: {listed(derived, 3)}."
    return [line]


def list_directions(model: FittedModel) -> dict[Hashable, str]:
    """Return the direction of each column that has a monotonic constraint."""
    pairs = zip(model.schema.labels, model.settings.get("monotonic_cst") or (), strict=False)
    return {name: "rises" if sign > 0 else "falls" for name, sign in pairs if sign}


def _describe_constraints(model: FittedModel) -> list[str]:
    lines, directions, labels = [], list_directions(model), model.schema.labels
    for word, opposite in ("rises", "lower"), ("falls", "raise"):
        if names := [name for name, direction in directions.items() if direction == word]:
            lines.append(f"Raising {listed(names)} can never {opposite} the score.")
    if isinstance(sets := model.settings.get("interaction_cst"), str):
        lines.append("Columns interact only in pairs." if sets == "pairwise" else _ADDITIVE)
    elif sets is not None:
        groups = [f"({listed([labels[at] for at in one])})" for one in sets if len(one) > 1]
        more = f" and {len(groups) - _MOST_NAMED:,} more" * (len(groups) > _MOST_NAMED)
        within = f"Columns interact only within: {', '.join(groups[:_MOST_NAMED])}{more}."
        lines.append(within if groups else _ADDITIVE)
    return lines or ["None."]


def _describe_threshold(estimator: Any) -> list[str]:
    if (threshold := getattr(estimator, "threshold_", None)) is None:
        return []
    model = estimator._model
    line = f"{threshold:.4g}. From that probability it predicts {model.classes.tolist()[1]!r}."
    if isinstance(rule := model.settings.get(THRESHOLD_RULE), dict):
        line += (
            f" That has the least expected cost, if a false positive costs "
            f"{rule['false_positive']:g} and a false negative {rule['false_negative']:g}."
        )
    elif rule is not None:
        line += f" It was tuned for {rule} on held-out rows."
    return [line]


def _describe_estimate(model: FittedModel) -> list[str]:
    """State the losses that the fit measured on rows that it held out."""
    is_squared = model.settings["loss"] in SquaredError.names and model.classes is None
    name, power = ("RMSE", 0.5) if is_squared else ("loss", 1)
    at, lines = model.best_round - 1, []
    if model.future is not None and model.future.loss is not None:
        expected = spell_briefly(model.future.loss**power)
        lines.append(f"Expected {name} on later rows: {expected}, by forward validation.")
    curve = model.validation_loss if model.cv_loss is None else model.cv_loss
    if curve is not None and not model.settings.get("distilled_from"):
        place = "on the validation set" if model.cv_loss is None else "in cross-validation"
        if model.cv_loss is not None and "forecast" in model.settings:
            place += " within the training period"
        held, trained = (spell_briefly(one[at] ** power) for one in (curve, model.train_loss))
        lines.append(f"The {name} was {held} {place}, and {trained} on the training rows.")
    scores = model.validation_score if model.cv_score is None else model.cv_score
    if scores is not None:
        scoring, best = model.settings[SCORING], spell_briefly(scores[at])
        lines.append(f"The number of rounds was chosen by {scoring}, which was {best} there.")
    return lines


def _describe_drift(drift: Drift) -> list[str]:
    columns = "No column has drifted from the training rows."
    if drift.drifted:
        columns = f"These columns have drifted from the training rows: {listed(drift.drifted)}."
    shift = drift.prediction
    return [f"{columns} The shift in the prediction is {shift.size} (PSI {shift.psi:.3f})."]


def _describe_version(model: FittedModel) -> str:
    if library := model.settings.get(IMPORTED):
        return f"Fitted with {library}, and reported by stagewise {__version__}."
    # Otherwise only files of the first release lack a summary.
    fitted_by = "0.1.0" if model.training is None else model.training.version
    if fitted_by == __version__:
        return f"Fitted with stagewise {fitted_by}."
    return f"Fitted with stagewise {fitted_by}, and reported by stagewise {__version__}."


def _describe_size(model: FittedModel) -> str:
    n_trees = model.forest.count_trees(model.best_round)
    line = f"The model is the sum of {n_trees:,} tree{'s' * (n_trees != 1)}"
    if n_taught := model.settings.get("distilled_from"):
        return f"{line}, a compact copy of {n_taught:,}."
    return f"{line}."
