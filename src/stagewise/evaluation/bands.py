"""Actual against expected totals, in bands of the prediction: gains and lift tables."""

from typing import Any, NamedTuple

import numpy as np

from stagewise.evaluation.printing import Section, percent, spell_amount
from stagewise.evaluation.sampling import UNDEFINED, Sample, estimate_ratio, find_interval
from stagewise.jit import Array

N_BANDS = 10
Columns = dict[str, list[Any]]
"""A table as plain lists, from which any library can make a data frame."""


def assign_bands(values: Array, weights: Array | None, n_bands: int) -> Array:
    """Return each row's band of about equal weight, rising from 0. Equal `values` share a band."""
    shares = np.arange(1, n_bands) / n_bands
    edges = np.unique(np.quantile(values, shares, weights=weights, method="inverted_cdf"))
    # Each edge is some row's value, so only the last band can be empty.
    return np.searchsorted(edges, values)


class Outcomes(NamedTuple):
    """What happened to some rows, and what was predicted. Each array has shape (n_rows,)."""

    actual: Array
    expected: Array
    ranking: Array
    """What orders the rows: the prediction for each unit of exposure, or a score."""
    weights: Array | None
    exposures: Array | None = None

    @property
    def sizes(self) -> Array | None:
        """Each row's weight times its exposure."""
        if self.weights is None or self.exposures is None:
            return self.exposures if self.weights is None else self.weights
        return self.weights * self.exposures

    def take(self, rows: Array) -> "Outcomes":
        """Return those of some `rows`."""
        return Outcomes._make(None if values is None else values[rows] for values in self)

    def actual_interval(self, is_centred: bool = False) -> tuple[float, float]:
        """Return a 95% interval for the mean outcome, for each unit of any exposure.

        It is for comparing with the mean prediction, so only the noise about the predictions
        counts, unless those are unknown or the outcome `is_centred` on them already.
        """
        actual, weights = self.actual, self.weights
        if (actual == actual[0]).all():
            return UNDEFINED
        exposures = np.ones(len(actual)) if self.exposures is None else self.exposures
        noise = actual if is_centred or np.isnan(self.expected[0]) else actual - self.expected
        error = Sample(weights, len(actual)).standard_error(
            estimate_ratio(noise, exposures, weights)
        )
        scale = "logit" if actual.dtype == bool else "log" if actual.min() >= 0 else "linear"
        return find_interval(estimate_ratio(actual, exposures, weights).value, error, scale)

    def total_by_band(self, n_bands: int = N_BANDS) -> dict[str, Array]:
        """Return each band's ends and weighted totals, from the lowest predictions up."""
        bands = assign_bands(self.ranking, sizes := self.sizes, n_bands)
        rows, weights = np.bincount(bands), 1.0 if self.weights is None else self.weights
        rates = self.expected if self.exposures is None else self.expected / self.exposures
        lowest, highest = np.full(len(rows), np.nan), np.full(len(rows), np.nan)
        np.fmin.at(lowest, bands, rates)
        np.fmax.at(highest, bands, rates)
        return {
            "lowest": lowest,
            "highest": highest,
            "rows": rows,
            "weight": np.bincount(bands, sizes),
            "actual": np.bincount(bands, weights * self.actual),
            "expected": np.bincount(bands, weights * self.expected),
        }


def measure_gains(outcomes: Outcomes) -> Columns:
    """Return a class's gains table, with the highest scores first."""
    table = {name: values[::-1] for name, values in outcomes.total_by_band().items()}
    weight, actual = table["weight"], table["actual"]
    table["rate"], total = actual / weight, actual.sum() or np.nan
    table["lift"] = table["rate"] * weight.sum() / total
    table["flagged"], table["captured"] = weight.cumsum() / weight.sum(), actual.cumsum() / total
    return {name: values.tolist() for name, values in table.items()}


def measure_bands(outcomes: Outcomes) -> Columns:
    """Return actual against expected, with the lowest predictions first."""
    table = outcomes.total_by_band()
    table["ratio"] = table["actual"] / np.where(table["expected"] > 0, table["expected"], np.nan)
    return {name: values.tolist() for name, values in table.items()}


def tabulate_gains(gains: Columns, positive: Any, has_probabilities: bool) -> Section:
    """Lay out the result of `measure_gains`."""
    columns = {
        "Top": [percent(share, 0) for share in gains["flagged"]],
        "Probability from": gains["lowest"],
        "Rows": gains["rows"],
        "Actual": [*map(spell_amount, gains["actual"])],
        "Expected": [*map(spell_amount, gains["expected"])],
        "Rate": [*map(percent, gains["rate"])],
        "Lift": [f"{lift:.2f}" for lift in gains["lift"]],
        "Captured": [*map(percent, gains["captured"])],
    }
    if not has_probabilities:
        del columns["Probability from"], columns["Expected"]
    note = (
        "Rows are in bands, from the highest score down. Lift is a band's rate over the overall "
        "rate. Captured is the share of the class that is in this band or above it."
    )
    return _tabulate(f"Gains for class {positive}", columns, note)


def tabulate_bands(bands: Columns, has_exposure: bool) -> Section:
    """Lay out the result of `measure_bands`."""
    columns = {
        "Band": [str(number) for number in range(1, len(bands["rows"]) + 1)],
        f"{'Rate' if has_exposure else 'Prediction'} from": bands["lowest"],
        "Rows": bands["rows"],
        **({"Exposure": [*map(spell_amount, bands["weight"])]} if has_exposure else {}),
        "Actual": [*map(spell_amount, bands["actual"])],
        "Expected": [*map(spell_amount, bands["expected"])],
        "Ratio": ["-" if np.isnan(ratio) else f"{ratio:.3f}" for ratio in bands["ratio"]],
    }
    kind = "exposure, by the predicted rate" if has_exposure else "weight, by the prediction"
    note = f"The bands have about equal {kind}. Actual and expected are totals."
    return _tabulate("Actual against expected", columns, note)


def _tabulate(title: str, columns: Columns, note: str) -> Section:
    return Section(title, list(columns), list(zip(*columns.values(), strict=True)), [note])
