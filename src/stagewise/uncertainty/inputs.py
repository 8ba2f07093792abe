"""The difficulty model's inputs: those that owe nothing to the targets, and the prediction's."""

from collections.abc import Mapping

import numpy as np

from stagewise.data.table import DenseTable, SparseTable, Table
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.stacks import Quantiles
from stagewise.model.calibration import N_PREDICTION_FEATURES, plain_schema
from stagewise.model.fitted import FittedModel

_MOST_COLUMNS = 128


def choose_inputs(model: FittedModel) -> Array:
    """Return all the plain inputs, or in a wide table those of the most influential columns."""
    owners = plain_schema(model.schema).input_columns()
    if model.schema.n_columns <= _MOST_COLUMNS:
        return np.arange(len(owners), dtype=np.int64)
    leading = np.argsort(-model.gain_shares(model.best_round), kind="stable")[:_MOST_COLUMNS]
    return np.flatnonzero(np.isin(owners, leading)).astype(np.int64)


def gather(table: Table, inputs: Array, rows: slice) -> Array:
    """Return some inputs of some rows, as one matrix of floats."""
    if isinstance(table, SparseTable):
        return table.by_row[rows][:, inputs].toarray(order="F").astype(np.float64)
    columns = [table.column(own, rows).astype(np.float64) for own in inputs.tolist()]
    return np.array([np.ma.filled(column, np.nan) for column in columns]).T


def join(
    matrix: Array, direct: Mapping[int, int], replaced: Mapping[int, Array], features: Array
) -> DenseTable:
    """Return gathered inputs with some of them replaced, followed by one target's features."""
    places = [(0, place) for place in range(matrix.shape[1])]
    places += [(1, place) for place in range(N_PREDICTION_FEATURES)]
    return DenseTable([matrix, features.T], places, direct).with_columns(replaced)


def prediction_features(
    model: FittedModel, loss: BaseLoss, scores: Array, offsets: Array | None
) -> Array:
    """Return an array of shape (n_targets, n_features, n_rows). The prediction comes first."""
    predictions = loss.predict(scores)
    features = np.zeros((model.n_targets or 1, N_PREDICTION_FEATURES, scores.shape[1]))
    if isinstance(loss, Quantiles):
        features[0, :2] = np.median(predictions, axis=0), np.ptp(predictions, axis=0)
    else:
        features[:, 0] = predictions
    if offsets is not None and (model.needs_offset or model.needs_exposure):
        features[:, 2] = offsets[: len(features)]
    return features
