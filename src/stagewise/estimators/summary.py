"""A fitted model in a few sentences."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from stagewise.data.column_types import COLUMN_TYPES
from stagewise.data.schema import Schema
from stagewise.data.source import listed
from stagewise.data.text.column import TextColumn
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
from stagewise.updating.record import list_updates

_MOST_NAMED, _WORDS_AN_OUTPUT = 5, 2
_PLURALS = {"category": "categories", "ignored": "ignored"}


class Summary(str):
    """Text that a prompt or a notebook shows as lines, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarise(model: FittedModel, threshold: float | None = None) -> Summary:
    """Say what was fitted, how the columns were read, which round is best and what mattered."""
    settings, best = model.settings, model.best_round
    lines = _describe_future(model)
    if IMPORTED in settings:
        lines.append(f"Imported from {settings[IMPORTED]}, with objective {settings['objective']}.")
    else:
        method = settings["method"]
        lines.append(f"Gradient boosting with loss {settings['loss']} and method {method}.")
    kind, names = name_outputs(model)
    if model.classes is not None and not model.n_targets:
        lines.append(f"Classes: {listed(model.classes.tolist())}.")
    elif names or "quantile" in settings:
        names = names or [settings["quantile"]]
        lines.append(f"{kind.capitalize() or 'Quantile'}s: {listed(names)}.")
    lines += _describe_decisions(model, threshold)
    for word, direction in ("Rises", 1), ("Falls", -1):
        pairs = zip(model.schema.labels, settings.get("monotonic_cst") or (), strict=False)
        if columns := [name for name, one in pairs if one == direction]:
            lines.append(f"{word} with {listed(columns)}, by constraint.")
    lines += _describe_columns(model.schema)
    if n_trees := settings.get("distilled_from"):
        lines.append(f"Compact copy of {n_trees:,} trees. Its loss is its distance from them.")
    lines += _describe_training(model)
    lines.append(f"Rounds fitted: {model.forest.n_rounds:,}.")
    if model.cv_loss is not None or model.validation_loss is not None:
        chosen_on = "the validation set" if model.cv_loss is None else "cross-validation"
        lines.append(f"Best round by {chosen_on}: {best:,}, which predictions use.")
    elif IMPORTED in settings and best < model.forest.n_rounds:
        lines.append(f"Best round: {best:,}, which predictions use.")
    lines += _describe_score(model)
    lines += _describe_losses(model)
    n_used = np.count_nonzero(model.influence_shares(best))
    lines.append(f"Predictors with influence: {n_used:,} of {model.schema.n_columns:,}.")
    if model.schema.columns_of(TextColumn):
        lines += _describe_words(model)
    return Summary("\n".join(lines))


def _describe_losses(model: FittedModel) -> list[str]:
    settings, best = model.settings, model.best_round
    if np.isnan(model.train_loss[best - 1]):
        return []
    curves = {
        "training": model.train_loss,
        "cross-validation": model.cv_loss,
        "validation": model.validation_loss,
    }
    losses = [f"{name} {one[best - 1]:.4g}" for name, one in curves.items() if one is not None]
    scope = ", within the training period" if "forecast" in settings else ""
    scope = ", on the rows of the last update" if UPDATES in settings else scope
    scope *= model.validation_loss is None
    return [f"Loss at round {best:,}{scope}: {', '.join(losses)}."]


def _describe_decisions(model: FittedModel, threshold: float | None) -> list[str]:
    lines = ["Probabilities: recalibrated on held-out rows."] * (RECALIBRATED in model.settings)
    if threshold is None or model.classes is None:
        return lines
    rule, origin = model.settings.get(THRESHOLD_RULE), ""
    if isinstance(rule, dict):
        origin = (
            f", from costs of {rule['false_positive']:g} for a false positive and "
            f"{rule['false_negative']:g} for a false negative"
        )
    elif rule is not None:
        origin = f", tuned for {rule} on held-out rows"
    positive = model.classes.tolist()[1]
    return [*lines, f"Threshold: {threshold:.4g} on the probability of {positive!r}{origin}."]


def _describe_score(model: FittedModel) -> list[str]:
    curves = {"cross-validation": model.cv_score, "validation": model.validation_score}
    best = model.best_round
    scores = [f"{name} {one[best - 1]:.4g}" for name, one in curves.items() if one is not None]
    if not scores:
        return []
    return [f"Deciding score, {model.settings[SCORING]}, at round {best:,}: {', '.join(scores)}."]


def _describe_training(model: FittedModel) -> list[str]:
    """Describe the fit, and then its latest update."""
    settings, updates, lines = model.settings, list_updates(model), []
    n_fitted = updates[0].first_round - 1 if updates else model.forest.n_rounds
    if "styles" in settings:
        lines += _describe_ensemble(
            settings, model.forest.count_trees(min(model.best_round, n_fitted))
        )
    if "forecast" in settings:
        lines += _describe_forecast(settings["forecast"])
    if (n_lasting := settings.get("rounds_for_later_rows")) and n_lasting < n_fitted:
        end = f" and up to {n_fitted:,}" * bool(updates)
        period = "the first training period" if updates else "the training period"
        lines.append(f"Rounds after {n_lasting:,}{end} act only within {period}.")
    if settings.get("cut_short"):
        lines.append("The time limit cut the fit short.")
    if earlier := updates[:-1]:
        n_rows = sum(one.n_rows for one in earlier)
        lines.append(f"Earlier updates: {len(earlier):,}, with {n_rows:,} rows in all.")
    return lines + [str(one) for one in updates[-1:]]


def _describe_words(model: FittedModel) -> list[str]:
    """Return a line for each text column whose words are used."""
    from stagewise.explain.strongest_words import find_strongest

    (kind, names), lines = name_outputs(model), []
    n_words = _WORDS_AN_OUTPUT if names else _MOST_NAMED
    for position, outputs in find_strongest(model, n_words, model.best_round).items():
        if names:
            sides = [
                (f"raising {kind} {name!r}", words.notable()[0])
                for name, words in zip(names, outputs, strict=True)
            ]
        elif model.classes is None or model.n_targets:
            sides = [
                *zip(["raising the prediction", "lowering it"], outputs[0].notable(), strict=True)
            ]
        else:
            towards = (f"towards class {label!r}" for label in model.classes.tolist()[::-1])
            sides = [*zip(towards, outputs[0].notable(), strict=True)]
        parts = [f"{side}: {listed(words)}" for side, words in sides if words]
        if len(parts) > _MOST_NAMED:
            parts[_MOST_NAMED:] = [f"and {len(parts) - _MOST_NAMED:,} more in strongest_words()"]
        if parts:
            lines.append(f"Words in {model.schema.labels[position]!r} {'; '.join(parts)}.")
    return lines


def _describe_future(model: FittedModel) -> list[str]:
    if (future := model.future) is None:
        return []
    period = model.training_period()
    assert period is not None
    lines = [f"Time column: {period.column!r}, from {period.start} to {period.end}."]
    if future.loss is None:
        return lines
    is_squared = model.settings["loss"] in SquaredError.names and model.classes is None
    root = f" (RMSE {future.loss**0.5:.4g})" if is_squared else ""
    return [f"Expected loss on later rows: {future.loss:.4g}{root}, by forward validation.", *lines]


def _describe_forecast(forecast: dict[str, Any]) -> list[str]:
    if forecast["trend"] is None:
        return ["Later rows: predicted as the latest are, since no trend did better."]
    series = f", and one for each {' and '.join(map(repr, forecast['series']))}"
    lines = [f"Later rows: {forecast['trend']} trend{series * bool(forecast['series'])}."]
    if half_life := forecast["half_life"]:
        lines.append(
            f"A row's weight halves with each {half_life:.0%} of the period that follows it."
        )
    if forecast["dropped_inputs"]:
        lines.append(f"Not used for later rows: {listed(forecast['dropped_inputs'], _MOST_NAMED)}.")
    return lines


def _describe_columns(schema: Schema) -> list[str]:
    """Count the columns by kind, and name the first few that are target-encoded or ignored."""
    columns = [(schema.labels[at], column) for at, column in schema.special.items()]
    counts = Counter(column.kind for _, column in columns)
    counts["number"] += schema.n_columns - len(columns)
    kinds = (
        f"{counts[kind]:,} {kind if counts[kind] == 1 else _PLURALS.get(kind, kind + 's')}"
        for kind in dict.fromkeys(column_type.kind for column_type in COLUMN_TYPES)
        if counts[kind]
    )
    lines = [f"Columns: {', '.join(kinds)}."]
    groups: dict[str, list[Hashable]] = {"Target-encoded": [], "Count-encoded": []}  # They lead.
    for name, column in columns:
        if heading := column.summary_heading:
            groups.setdefault(heading, []).append(name)
    return lines + [
        f"{title}: {listed(names, _MOST_NAMED)}." for title, names in groups.items() if names
    ]


def _describe_ensemble(settings: dict[str, Any], n_trees: int) -> list[str]:
    n_folds = settings["cv"]
    chosen_on = {None: "the validation set", 1: "one fold"}.get(n_folds, f"{n_folds} folds")
    lines = [f"Automatic blend of {n_trees:,} trees, chosen on {chosen_on}."]
    lines += [
        f"Style {style['style']}: weight {style['weight']:.2f}, {settings['members_per_style']:,} "
        f"× {style['n_estimators']:,} rounds at rate {style['learning_rate']:.3g}."
        for style in settings["styles"]
    ]
    lines += [
        f"One target of {old:.6g} lay far beyond the others, and was taken as {new:.6g}."
        for old, new in settings.get("clipped_targets", [])[:_MOST_NAMED]
    ]
    if derived := settings["derived_inputs"]:
        lines.append(f"Derived inputs: {listed(derived, 3)}.")
    return lines
