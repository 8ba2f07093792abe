"""Makes a model that imitates another within a number of bytes. The package lists the steps."""

import bisect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.dataset import Dataset
from stagewise.distillation.pruning import (
    keep_best_inputs,
    merge_statistics,
    round_statistics,
    shrink_schema,
)
from stagewise.distillation.recalibration import allow_for_student, shrink_calibrations
from stagewise.distillation.student import Student, StudentTrainer
from stagewise.distillation.synthetic import make_rows
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.model.file import measure_file
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest
from stagewise.model.rounding import round_forest
from stagewise.model.serialization import measure_part
from stagewise.params.settings import Settings
from stagewise.threads import Threads

_MOST_ROWS, _FEWEST_ROWS, _ROWS_PER_ROUND = 160_000, 2_000, 800
_MOST_CELLS, _CELLS_PER_OUTPUT = 2**24, 4
_HELD_OUT_SHARE, _PILOT_SHARE, _PILOT_ROUNDS = 0.05, 0.25, 50
_ROUNDS_PER_INPUT, _FEWEST_INPUTS = 20, 11
_LEAST_TREE_SHARE, _MOST_SUMMARY_SHARE, _BYTES_PER_SCORE = 0.3, 0.1, 200
_FOREST_BYTES, _BYTES_PER_INPUT = 2_000, 5
"""What the file takes for a forest, however few its trees."""
_MOST_UNEXPLAINED, _ENOUGH_ROWS = 0.1, 1_000
_OF_TEACHER_ALONE = (
    "styles",
    "members_per_style",
    "rounds_for_later_rows",
    "n_iter_no_change",
    "cv",
    "updates",
)
_OF_STUDENT = (
    *("learning_rate", "max_depth", "max_leaf_nodes", "min_samples_leaf", "l2_regularization"),
    *("subsample", "max_features", "max_bins"),
    *("l1_regularization", "min_hessian_leaf", "max_features_per_tree"),
)
_PARTS = {
    "its columns": ["schema"],
    "its intervals or sets": ["calibration", "future"],
    "its survival curves and influences": ["learnt"],
    "its summary of the training rows": ["training"],
    "one round of trees": ["forest"],
    "its parameters and classes": ["params", "settings", "classes"],
}


@dataclass(frozen=True)
class SizeLimit:
    """The most bytes that a model's file may have, and what gives the content of that file."""

    max_bytes: int
    to_document: Callable[[FittedModel], dict[str, Any]]

    def count_spare(self, model: FittedModel) -> int:
        """Return the bytes that `model` leaves. They are negative if it is too large."""
        return self.max_bytes - measure_file(self.to_document(model))

    def refusal(self, smallest: FittedModel) -> ValueError:
        """Return an error that says what takes the bytes of the `smallest` model."""
        content = self.to_document(smallest)
        sizes = {
            name: measure_part([content[key] for key in keys]) for name, keys in _PARTS.items()
        }
        largest = max(sizes, key=sizes.__getitem__)
        return ValueError(
            f"max_bytes={self.max_bytes:,} is too few. With one round of trees the model takes "
            f"{measure_file(content):,} bytes, of which {sizes[largest]:,} are for {largest}."
        )


def distil(
    model: FittedModel, loss: BaseLoss, source: Source, limit: SizeLimit, threads: Threads
) -> FittedModel:
    """Return a small, fast imitation of a `model` with this `loss`, for rows like `source`'s."""
    teacher = _keep_best_rounds(model)
    trainer = StudentTrainer(teacher, loss, threads)
    n_rows = _count_rows(trainer, source)
    source = _load_sample(source, n_rows)
    teacher.schema.read(source)  # Any error should be about the user's rows, not made-up ones.
    is_fast = trainer.is_teacher_fast or "distilled_from" in teacher.settings
    if is_fast and limit.count_spare(teacher) >= 0:
        return teacher
    teacher = _shrink_summary(teacher, _MOST_SUMMARY_SHARE * limit.max_bytes)
    _warn_if_few(source.n_rows, teacher.forest)
    rows = make_rows(teacher, source, n_rows, derive_key(teacher.settings["random_state"]))
    scores = teacher.score(rows, None, teacher.best_round, threads.size)
    first = int(_HELD_OUT_SHARE * n_rows)
    held_out, training = rows.take(slice(first)), rows.take(slice(first, None))
    schema = round_statistics(_choose_inputs(trainer, training, scores[:, first:]))
    shrunk, n_spare = _make_room(teacher, schema, limit)
    settings = trainer.plan(n_spare)
    student = trainer.fit(shrunk.schema, shrunk.schema.read(training), scores[:, first:], settings)

    def assemble(n_rounds: int) -> FittedModel:
        small = _to_model(shrunk, student, settings, n_rounds)
        return allow_for_student(small, loss, held_out, scores[:, :first])

    small = _cut_to_fit(assemble, settings.n_estimators, limit)
    if settings.replace(n_estimators=small.best_round) != trainer.plan():  # Bytes were short.
        _warn_if_far(student.losses[: small.best_round + 1], limit.max_bytes)
    return small


def _keep_best_rounds(model: FittedModel) -> FittedModel:
    """Return a `model` without the parts that prediction does not use."""
    best = model.best_round
    curves = {name: None if one is None else one[:best] for name, one in model.curves().items()}
    changes: dict[str, Any] = {"forest": model.forest.rounds(slice(best)), **curves}
    if (summary := model.training) is not None and summary.n_rounds > best:
        changes["training"] = replace(summary, n_rounds=best)
    kept = replace(model, out_of_fold=None, **changes)
    return kept.noted({"n_estimators": best})


def _shrink_summary(model: FittedModel, n_bytes: float) -> FittedModel:
    """Drop from the training summary the columns that gain least, until it fits `n_bytes`."""
    summary, gains = model.training, model.column_gains(model.best_round)
    while summary is not None and len(summary.positions) and measure_part(summary) > n_bytes:
        ranked = summary.positions[np.argsort(-gains[summary.positions], kind="stable")]
        summary = summary.keeping(ranked[: 3 * len(ranked) // 4])
    return model.changed(training=summary)


def _count_rows(trainer: StudentTrainer, source: Source) -> int:
    """Return how many rows to make up. More trees need more, and wide rows leave room for fewer."""
    forest = trainer.teacher.forest
    width = len(forest.thresholds) + _CELLS_PER_OUTPUT * forest.n_outputs
    if sparse.issparse(source.matrix):
        width += source.matrix.nnz // source.n_rows - source.n_columns
    n_rows = min(_ROWS_PER_ROUND * trainer.count_rounds(), _MOST_CELLS // width, _MOST_ROWS)
    return max(n_rows, _FEWEST_ROWS)


def _load_sample(source: Source, n_rows: int) -> Source:
    unlabelled = Dataset(source, None, np.zeros(source.n_rows, np.int8), None, None)
    sample = unlabelled.load_sample(None, n_rows)
    return (sample.source if sample.rows is None else sample.source.take(sample.rows)).read_once()


def _choose_inputs(trainer: StudentTrainer, source: Source, scores: Array) -> Schema:
    """Return the teacher's schema with the statistics and derived inputs that a pilot uses most.

    To compute and bin one input takes about as long as seven rounds of trees.
    """
    schema, rows = trainer.teacher.schema, slice(int(_PILOT_SHARE * source.n_rows))
    if not (schema.derived or schema.target_encoded):
        return schema
    source, settings = source.take(rows).read_once(), trainer.plan(most_rounds=_PILOT_ROUNDS)
    schema = merge_statistics(schema, schema.read(source))
    pilot = trainer.fit(schema, schema.read(source), scores[:, rows], settings)
    n_kept = max(trainer.count_rounds() // _ROUNDS_PER_INPUT, _FEWEST_INPUTS) + len(scores)
    return keep_best_inputs(schema, pilot.booster.forest(), n_kept)


def _make_room(teacher: FittedModel, schema: Schema, limit: SizeLimit) -> tuple[FittedModel, int]:
    """Return the `teacher` with so little of a `schema` that trees have room, and their bytes."""
    n_bytes = (1 - _LEAST_TREE_SHARE) * limit.max_bytes
    left_out = dict.fromkeys(["forest", *teacher.curves()])
    for_trees = limit.max_bytes - _FOREST_BYTES - _BYTES_PER_INPUT * schema.n_inputs
    while True:
        schema, size = shrink_schema(schema, n_bytes)
        shrunk = shrink_calibrations(teacher, schema, limit.max_bytes // _BYTES_PER_SCORE)
        content = limit.to_document(replace(shrunk, forest=teacher.forest.rounds(slice(1))))
        n_spare = for_trees - measure_file(content | left_out)
        if not size or n_spare >= _LEAST_TREE_SHARE * (size + n_spare):
            return shrunk, n_spare
        n_bytes = (1 - _LEAST_TREE_SHARE) * size


def _to_model(
    shrunk: FittedModel, student: Student, settings: Settings, n_rounds: int
) -> FittedModel:
    """Put the first `n_rounds` of a `student` in the place of a teacher's trees."""
    kept = {name: one for name, one in shrunk.settings.items() if name not in _OF_TEACHER_ALONE}
    kept |= {name: getattr(settings, name) for name in _OF_STUDENT} | {"n_estimators": n_rounds}
    if "derived_inputs" in kept:
        kept["derived_inputs"] = shrunk.schema.input_names()[len(shrunk.schema.input_columns()) :]
    return replace(
        shrunk,
        forest=round_forest(student.booster.forest(n_rounds)),
        settings={"distilled_from": len(shrunk.forest.tree_starts) - 1} | kept,
        best_round=n_rounds,
        train_loss=student.losses[1 : n_rounds + 1],
        cv_loss=None,
        validation_loss=None,
        training=shrunk.training and replace(shrunk.training, n_rounds=n_rounds),
    ).without_scores()


def _cut_to_fit(
    assemble: Callable[[int], FittedModel], n_rounds: int, limit: SizeLimit
) -> FittedModel:
    """Return the model of the most rounds, up to `n_rounds`, that is within the `limit`."""
    if limit.count_spare(whole := assemble(n_rounds)) >= 0:
        return whole
    # Bisection ends on a count that it has measured, even if sizes do not always rise.
    n_rounds = bisect.bisect(range(1, n_rounds), 0, key=lambda n: -limit.count_spare(assemble(n)))
    if not n_rounds:
        raise limit.refusal(assemble(1))
    return assemble(n_rounds)


def _warn_if_few(n_rows: int, forest: Forest) -> None:
    if n_rows < min(_ENOUGH_ROWS, forest.rows.max() / 2):
        warnings.warn(
            f"X has only {n_rows:,} row{'s' * (n_rows > 1)}, so the compact model may be much "
            f"worse on others. Give it {_ENOUGH_ROWS:,} or more, such as the training rows.",
            stacklevel=4,
        )


def _warn_if_far(losses: Array, max_bytes: int) -> None:
    if losses[0] and (share := losses[-1] / losses[0]) > _MOST_UNEXPLAINED:
        warnings.warn(
            f"Within max_bytes={max_bytes:,}, the compact model misses {share:.0%} of the "
            "variation in the full one's scores. Allow more bytes, or check it on labelled rows.",
            stacklevel=4,
        )
