"""Gives a student its teacher's intervals or sets: in fewer bytes, and allowing for its own errors.

No true targets are at hand. So the teacher stands in for the truth, on rows that the student did
not train on.
"""

from dataclasses import dataclass, replace

import numpy as np

from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.distillation.pruning import find_entries
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import LEAST_WEIGHT, Calibration, Errors, Scores, plain_schema
from stagewise.model.fitted import FittedModel
from stagewise.model.rounding import round_forest
from stagewise.uncertainty.conformal import effective_size, measure_nonconformity, sort_scores
from stagewise.uncertainty.difficulty import predict_log_sizes, prediction_features
from stagewise.uncertainty.intervals import expected_sizes

_FEWEST_SCORES, _FEWEST_OF_A_CLASS, _DRAWS_PER_SCORE = 100, 20, 16


def shrink_calibrations(teacher: FittedModel, schema: Schema, n_scores: int) -> FittedModel:
    """Return the `teacher` with calibrations of about `n_scores` each, for a pruned `schema`."""

    def shrink(calibration: Calibration | None) -> Calibration | None:
        if not isinstance(calibration, tuple):
            return calibration and _thin_classes(calibration, max(n_scores, _FEWEST_SCORES))
        n_each = n_scores // sum(len(errors.bands) for errors in calibration)
        return tuple(_shrink_errors(one, teacher.schema, schema, n_each) for one in calibration)

    future = teacher.future
    future = future and replace(future, calibration=shrink(future.calibration))
    return replace(teacher, schema=schema, calibration=shrink(teacher.calibration), future=future)


def _shrink_errors(errors: Errors, before: Schema, after: Schema, n_scores: int) -> Errors:
    if (difficulty := errors.difficulty) is not None:
        owners, effects = plain_schema(before).input_columns()[difficulty.inputs], {}
        for place, values in difficulty.level_effects.items():
            forms = (schema.target_encoded[owners[place]] for schema in (before, after))
            effects[place] = values[find_entries(*forms)]
        forest = round_forest(difficulty.forest)
        difficulty = replace(difficulty, level_effects=effects, forest=forest)
    bands = tuple(_thin(band, max(n_scores, _FEWEST_SCORES)) for band in errors.bands)
    return replace(errors, difficulty=difficulty, bands=bands)


def _thin(scores: Scores, most: int) -> Scores:
    """Return evenly spaced quantiles, of equal weight, and no more than the rows can tell apart."""
    size = min(most, int(effective_size(scores.weights, len(scores.values))))
    return Scores(_find_quantiles(scores, _space_evenly(max(size, 1))), None)


def _thin_classes(scores: Scores, most: int) -> Scores:
    """Thin each class's scores, with weights that keep its share. A rare one keeps enough."""
    if scores.classes is None:
        return _thin(scores, most)
    totals = np.bincount(scores.classes, scores.weights)
    present = np.flatnonzero(totals)
    fewest = np.clip(most // len(present), _FEWEST_OF_A_CLASS, _FEWEST_SCORES)
    wanted = np.maximum(most * totals / totals.sum(), fewest).astype(int)
    parts = [_thin(scores.of_class(at), wanted[at]).values for at in present.tolist()]
    sizes = np.array([*map(len, parts)])
    weights = totals[present] / sizes
    weights = np.maximum(weights / weights.max(), LEAST_WEIGHT).repeat(sizes)
    classes = present.repeat(sizes)
    return sort_scores(np.concatenate(parts), weights if np.ptp(weights) else None, classes)


def _space_evenly(size: int) -> Array:
    """Return the expected share of all scores that is below each in a sample of this `size`."""
    return np.arange(1, size + 1) / (size + 1)


def _accumulate(scores: Scores) -> Array:
    sums = np.cumsum(np.ones(len(scores.values)) if scores.weights is None else scores.weights)
    return sums / sums[-1]


def _find_quantiles(scores: Scores, shares: Array) -> Array:
    return scores.values[np.searchsorted(_accumulate(scores), shares)]


def allow_for_student(
    student: FittedModel, loss: BaseLoss, source: Source, taught: Array
) -> FittedModel:
    """Adjust a `student`'s calibrations by some rows, to which the teacher gave `taught` scores."""
    if student.needs_offset or student.needs_exposure:  # The size of an error depends on those.
        return student
    future, horizons = student.future, student.read_horizons(source)

    def adjust(calibration: Calibration | None, rows: Array) -> Calibration | None:
        if calibration is None or not len(rows):
            return calibration
        widths = 1.0 if future is None else future.widths(horizons[rows])
        return _Comparison(student, loss, source.take(rows), taught[:, rows], widths).adjust(
            calibration
        )

    if future is not None:
        later = adjust(future.calibration, np.flatnonzero(horizons))
        student = student.changed(future=replace(future, calibration=later))
    return student.changed(calibration=adjust(student.calibration, np.flatnonzero(horizons == 0)))


@dataclass(frozen=True)
class _Comparison:
    """A student and its teacher's scores, on some rows whose errors have these `widths`."""

    student: FittedModel
    loss: BaseLoss
    source: Source
    taught: Array
    widths: Array | float

    def adjust(self, calibration: Calibration) -> Calibration:
        """Return a `calibration` under which the student covers as much as the teacher did."""
        scores = self.student.score(self.source, None, self.student.best_round, 1)
        if isinstance(calibration, Scores):
            can_simulate = self.loss.has_probabilities and not self.student.n_targets
            return self._match_coverage(calibration, scores) if can_simulate else calibration
        with np.errstate(all="ignore"):
            own, taught = (
                prediction_features(self.student, self.loss, one, None)
                for one in (scores, self.taught)
            )
            return tuple(map(self._widen, calibration, own, taught[:, 0]))

    def _match_coverage(self, calibration: Scores, scores: Array) -> Scores:
        """Raise each threshold until the student's sets hold as much probability as before."""
        chances = self.loss.probabilities(self.taught) + LEAST_WEIGHT
        both = [
            measure_nonconformity(one, self.widths, self.loss, False)
            for one in (self.taught, scores)
        ]
        values, classes = calibration.values.copy(), calibration.classes
        everything = [(slice(None), slice(None))]
        parts = (
            everything if classes is None else [(classes == at, at) for at in np.unique(classes)]
        )
        for rows, columns in parts:
            weights = chances[:, columns].ravel()
            taught, own = (sort_scores(one[:, columns].ravel(), weights) for one in both)
            places = np.searchsorted(taught.values, values[rows], "right")
            moved = _find_quantiles(own, np.append(0, _accumulate(taught))[places])
            values[rows] = np.maximum(moved, values[rows])
        return sort_scores(values, calibration.weights, classes)

    def _widen(self, errors: Errors, features: Array, taught: Array) -> Errors:
        """Add the student's distance from the teacher to the teacher's own errors."""
        logs, plain = np.log(self.widths), plain_schema(self.student.schema)
        if errors.difficulty is not None:
            table = plain.read(self.source)
            logs = logs + predict_log_sizes(errors.difficulty, plain, table, features, 1)
        sizes = expected_sizes(features[0], errors.power, logs)
        distances = np.nan_to_num((taught - features[0]) / sizes)
        numbers = np.searchsorted(errors.edges, features[0], "right")
        bands = (_add_noise(band, distances[numbers == at]) for at, band in enumerate(errors.bands))
        return replace(errors, bands=tuple(bands))


def _add_noise(scores: Scores, noise: Array) -> Scores:
    """Return as many scores, distributed as the sum of one of `scores` and one of `noise`."""
    if not len(noise):
        return scores
    values = scores.values.repeat(_DRAWS_PER_SCORE)
    sums = sort_scores(values + np.resize(noise, len(values)), None)
    return Scores(_find_quantiles(sums, _space_evenly(len(scores.values))), None)
