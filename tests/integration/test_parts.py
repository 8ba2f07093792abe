"""A table in parts gives the model that it gives in memory, however it is cut.

The cluster is played by parts in this process, whose steps and results are pickled as on the way to
a worker and back. `test_dask.py` has real workers.
"""

import contextlib
import dataclasses
import itertools
import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from texts import make_jobs, make_messages

from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
    Loss,
)
from stagewise.auto import fit as automatic
from stagewise.auto import fold_data
from stagewise.backends.cpu.backend import CpuBackend
from stagewise.boosting import booster as boosting
from stagewise.data import binning, scans
from stagewise.data import schema_inference as survey
from stagewise.dataset import Dataset, HeldOut
from stagewise.estimators import base
from stagewise.estimators.arguments import FitArguments
from stagewise.partitions import LocalPartitions, Partitions, in_memory
from stagewise.preprocessing import preparation, target_encoder

N_ROWS = 3000
CUTS = [0, 0, 1, 700, 700, 1900, 2990, N_ROWS, N_ROWS]


def carried(value):
    return pickle.loads(cloudpickle.dumps(value))


class FarParts(Partitions):
    is_remote = True

    def __init__(self, parts):
        self.parts = parts

    def __len__(self):
        return len(self.parts)

    def __reduce__(self):
        raise AssertionError("A step must not hold parts.")

    def map(self, step, *others):
        others = (getattr(entry, "parts", entry) for entry in others)
        return FarParts(self.parts.map(carried(step), *others))

    def only(self, numbers):
        return FarParts(self.parts.only(numbers))

    def combine(self, merge):
        return FarParts(self.parts.combine(carried(merge)))

    def persist(self):
        return FarParts(self.parts.persist())

    def gather(self):
        return carried(self.parts.gather())


@dataclasses.dataclass
class Cut:
    """A table that is on the pretended cluster."""

    tables: list


def cut(X, cuts=CUTS):
    return Cut([X[start:stop] for start, stop in itertools.pairwise(cuts)])


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    @contextlib.contextmanager
    def divide(given):
        ends = np.cumsum([0, *map(len, given.X.tables)])
        vectors = [given.y, given.sample_weight, given.offset, given.exposure]
        yield FarParts(
            in_memory(
                *(
                    FitArguments(
                        X,
                        *(entry if np.ndim(entry) == 0 else entry[start:stop] for entry in vectors),
                    )
                    for X, start, stop in zip(given.X.tables, ends, ends[1:], strict=False)
                )
            )
        )

    def bring_here(rows, pieces):
        pieces = pieces.gather()
        sizes = [piece.table.n_rows for piece in pieces[:-1]]
        assert [piece.first for piece in pieces[1:]] == np.cumsum(sizes).tolist()
        targets, scores, weights = zip(*(piece.sample for piece in pieces), strict=True)
        dataset = Dataset(None, None, np.concatenate(targets), None, np.hstack(scores))
        values = None if weights[0] is None else np.concatenate(weights)
        vars(dataset)["weights"] = dataclasses.replace(rows.dataset.weights, values=values)
        assert dataset.scaled_total == rows.dataset.scaled_total
        if not hasattr(rows.table, "tables"):
            return HeldOut(dataset, rows.table)
        tables = in_memory(*(piece.table for piece in pieces))
        return HeldOut(dataset, dataclasses.replace(rows.table, tables=tables))

    def start_backend(job, threads):
        if not job.data.table.partitions().is_remote:
            return CpuBackend(job, threads)

        class Gathered(type(job)):
            training_loss = job.training_loss

            def initial_scores(self, dataset, table, n_threads):
                return dataset.offsets

        dataset, table = bring_here(job.data, job.pieces())
        data = dataclasses.replace(job.data, dataset=dataset, table=table)
        held_out = job.held_out and bring_here(job.held_out, job.held_out_pieces())
        return CpuBackend(Gathered(job.config, data, held_out, job.bins, job.earlier), threads)

    monkeypatch.setattr(base, "is_distributed", lambda X: isinstance(X, Cut))
    monkeypatch.setattr(base, "open_on_cluster", divide)
    monkeypatch.setattr(boosting, "_start_backend", start_backend)
    monkeypatch.setattr(binning, "_SAMPLE_ROWS", 512)
    monkeypatch.setattr(binning, "_ROWS_PER_BIN", 2)
    monkeypatch.setattr(survey, "_FEWEST_TO_HASH", 100)


def make_table(n_rows=N_ROWS, seed=0):
    random = np.random.default_rng(seed)
    shops, kinds = random.integers(200, size=n_rows), random.integers(5, size=n_rows)
    X = pd.DataFrame(
        {
            "size": random.normal(size=n_rows),
            "gaps": np.where(random.random(n_rows) < 0.2, np.nan, random.random(n_rows)),
            "count": random.integers(40, size=n_rows),
            "large": 2**60 + random.integers(9, size=n_rows),
            "rare": np.isin(np.arange(n_rows), [5, 2000]) * random.random(n_rows),
            "constant": 1.0,
            "kind": np.array(list("abcde"))[kinds],
            "shop": [f"shop {number}" for number in shops],
            "id": [f"row {number}" for number in range(n_rows)],
            "nearly_id": [f"row {number % 2950}" for number in range(n_rows)],
            "day": pd.Timestamp("2020") + pd.to_timedelta(random.integers(9000, size=n_rows), "h"),
        }
    )
    signal = X["size"] + np.sin(shops) + kinds % 2 + X["large"] % 2 + 20 * X["rare"]
    return X, signal.to_numpy() + random.normal(size=n_rows)


def make_weights(kind):
    random = np.random.default_rng(1)
    weights = {
        "none": None,
        "whole": random.integers(4, size=N_ROWS).astype(float),
        "fractional": 10 ** random.uniform(-2, -1, N_ROWS),
    }[kind]
    if weights is not None:
        weights[:700] = 0  # Two whole parts.
    return weights


@pytest.fixture
def saved(tmp_path):
    def read(model):
        model.save(tmp_path / "model.json")
        return (tmp_path / "model.json").read_text()

    return read


@pytest.fixture
def assert_same(saved):
    def check(model, X, y, parts=None, **arguments):
        whole = clone(model).fit(X, y, **arguments)
        if "X_val" in arguments:
            arguments["X_val"] = cut(arguments["X_val"], [0, 10, 10, 400, N_ROWS])
        assert saved(clone(model).fit(parts or cut(X), y, **arguments)) == saved(whole)
        return whole

    return check


class Smooth(Loss):
    def value(self, y, raw):
        return np.sqrt(1 + (raw - y) ** 2)

    def gradient(self, y, raw):
        return (raw - y) / self.value(y, raw)

    def hessian(self, y, raw):
        return 1 / self.value(y, raw)


@pytest.mark.parametrize("rounds", [5, "auto"])
def test_text_is_the_same(assert_same, monkeypatch, rounds):
    monkeypatch.setattr(preparation, "_ROWS_SEARCHED_FOR_TEXT", 1000)
    monkeypatch.setattr(target_encoder, "_MOST_TEXTS", 1500)
    (X, signal), (jobs, pay) = make_messages(N_ROWS), make_jobs(N_ROWS)
    X = X.join(jobs).assign(spec=[f"{at % 97} by {at % 89} cm" for at in range(N_ROWS)])
    X.loc[:800, "message"], X.loc[2000:2002, "title"] = None, "rare data clerk"
    model = GradientBoostingRegressor(n_estimators=rounds, learning_rate=0.7)
    whole = assert_same(model, X, signal + pay + np.arange(N_ROWS) % 97 / 30)
    assert [*whole.column_kinds_.values()].count("text") == 3


def test_local_parts_merge_neighbours_in_order():
    for count in range(1, 20):
        parts = LocalPartitions(lambda count=count: ([one] for one in range(count)), count)
        assert parts.reduce(list.__add__) == list(range(count))


@pytest.mark.parametrize("weights", ["none", "whole", "fractional"])
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma", "tweedie", Smooth()])
def test_a_regressor_is_the_same(assert_same, loss, weights):
    X, y = make_table()
    known = {"offset": np.cos(np.arange(N_ROWS))} if weights != "whole" else {}
    if loss in ("poisson", "gamma", "tweedie"):
        y, known["exposure"] = np.exp(y.clip(max=4) / 2), 1 + np.arange(N_ROWS) % 3
        y = y if loss == "gamma" else np.floor(y)
    model = GradientBoostingRegressor(loss=loss, n_estimators=3, subsample=0.7)
    schema = assert_same(model, X, y, sample_weight=make_weights(weights), **known).schema_
    assert 7 in schema.target_encoded
    assert schema.column(8).kind == "ignored"


@pytest.mark.parametrize(
    ("loss", "n_classes", "weights", "options"),
    [
        ("log_loss", 2, "none", {"class_weight": "balanced"}),
        ("log_loss", 3, "fractional", {"class_weight": "balanced"}),
        ("log_loss", 3, "whole", {"class_weight": {"class 1": 3}}),
        ("exponential", 2, "fractional", {}),
        ("exponential", 3, "none", {"method": "friedman", "max_bins": 50}),
        ("squared_error", 3, "whole", {}),
    ],
)
@pytest.mark.parametrize("has_offset", [False, True])
def test_a_classifier_is_the_same(assert_same, loss, n_classes, weights, options, has_offset):
    X, y = make_table()
    codes = np.digitize(y, [1, 2.5][: n_classes - 1])
    codes[:1900] = np.minimum(codes[:1900], 1)  # Most parts lack a class.
    labels = pd.Series([f"class {code}" for code in codes], name="label")
    offset = np.random.default_rng(2).normal(size=(N_ROWS, 3))[:, 0 if n_classes == 2 else ...]
    model = GradientBoostingClassifier(loss=loss, n_estimators=2, **options)
    known = {"offset": offset} if has_offset else {}
    assert_same(model, X, labels, sample_weight=make_weights(weights), **known)


@pytest.mark.parametrize("kind", [GradientBoostingRegressor, GradientBoostingClassifier])
@pytest.mark.parametrize("max_bins", [255, 2000])
def test_an_array_with_several_targets_is_the_same(assert_same, kind, max_bins):
    X = np.random.default_rng(0).integers(50, size=(N_ROWS, 4)).astype(np.float32)
    model = kind(n_estimators=2, categorical_features=[1], max_bins=max_bins)
    y = np.column_stack([X[:, 0] > 9, X[:, 1] % 2 > 0]).astype(int)
    assert_same(model, X, y, sample_weight=make_weights("fractional"))


def test_types_may_drift_between_parts(assert_same):
    X, y = make_table()
    X["empty"], X["zoned"] = None, X["day"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    parts = [entry.copy() for entry in cut(X, [0, 1000, 2000, N_ROWS]).tables]
    parts[0] = parts[0].assign(kind=None, gaps=None, day=None, shop=np.nan, zoned=pd.NaT)
    parts[1] = parts[1].astype({"count": float, "kind": "category", "size": np.float32})
    parts[2]["kind"] = parts[2]["kind"].replace("a", "z").astype("category")
    parts[2] = parts[2][X.columns[::-1]]
    whole = pd.concat([entry.astype({"kind": object, "zoned": object}) for entry in parts])
    model = GradientBoostingRegressor(n_estimators=3, categorical_features=["count"])
    assert "z" in assert_same(model, whole, y, Cut(parts)).schema_.column(6).levels


def test_early_stopping_and_calibration_are_the_same(assert_same):
    (X, y), (X_val, y_val) = make_table(), make_table(seed=1)
    model = GradientBoostingRegressor(n_estimators=50, learning_rate=0.8, n_iter_no_change=2)
    held = {"X_val": X_val, "y_val": y_val, "sample_weight_val": make_weights("fractional")}
    assert assert_same(model, X, y, **held).n_estimators_ < 50


def test_scoring_and_a_tuned_threshold_are_the_same(assert_same):
    (X, y), (X_val, y_val) = make_table(), make_table(seed=1)
    options = {"scoring": "roc_auc", "threshold": "f1", "class_weight": "balanced"}
    model = GradientBoostingClassifier(n_estimators=5, **options)
    held = {"X_val": X_val, "y_val": y_val > 1, "sample_weight_val": make_weights("fractional")}
    assert assert_same(model, X, y > 1, **held).threshold_ != 0.5


def test_a_warm_start_is_the_same(saved):
    (X, y), (X_val, y_val) = make_table(), make_table(seed=1)
    model = GradientBoostingRegressor(n_estimators=4, subsample=0.5, warm_start=True)
    whole = clone(model).fit(X, y, X_val=X_val, y_val=y_val)
    model.set_params(n_estimators=2).fit(X, y).set_params(n_estimators=4)
    model.fit(cut(X), y, X_val=cut(X_val), y_val=y_val)
    assert_array_equal(model.predict(X), whole.predict(X))
    assert_array_equal(model.validation_loss_, whole.validation_loss_)
    with pytest.raises(ValueError, match="same rows, targets and weights"):
        model.set_params(n_estimators=6).fit(cut(X), y[::-1])


def test_a_short_table_gets_the_same_default_model(assert_same):
    X, y = make_table(300)
    model = GradientBoostingRegressor(learning_rate=0.5, n_iter_no_change=2)
    assert_same(model, X, y, cut(X, [0, 100, 300]), sample_weight=np.arange(300) % 3)


@pytest.mark.parametrize("has_validation", [False, True])
def test_the_default_model_of_a_long_table_is_about_as_good(monkeypatch, has_validation):
    def make(seed):
        X, y = make_table(seed=seed)
        X = X.drop(columns=["id", "nearly_id"])
        return X, y + 2 * (X["count"] * 7 % 3) * (X["kind"] == "a") > 1

    monkeypatch.setattr(scans, "_MOST_CELLS_HELD", 0)
    monkeypatch.setattr(automatic, "SAMPLE_ROWS", 2000)
    monkeypatch.setattr(fold_data, "SAMPLE_ROWS", 2000)
    (X, y), (X_val, y_val), (X_new, y_new) = map(make, range(3))
    model = GradientBoostingClassifier(learning_rate=0.3, n_iter_no_change=3)
    weights = (np.arange(N_ROWS) % 10 > 0) * 1.0
    losses = []
    for place in (lambda table: table), cut:
        held = {"X_val": place(X_val), "y_val": y_val} if has_validation else {}
        losses.append(model.fit(place(X), y, weights, **held).evaluate(X_new, y_new).log_loss)
    assert losses[1] < 1.03 * losses[0]
    assert model.predict_set(X_new)[np.arange(N_ROWS), y_new * 1].mean() == pytest.approx(0.9, 0.04)
    if not has_validation:
        assert np.isnan(model.oof_prediction_[::10]).all()
        held = np.flatnonzero(~np.isnan(model.oof_prediction_[:, 1]))
        assert ((model.oof_prediction_[held, 1] > 0.5) == y[held]).mean() > 0.7


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GradientBoostingClassifier(loss="hinge"), "loss='hinge'"),
        (GradientBoostingSurvival(), "loss='cox'"),
        (GradientBoostingSurvival(loss="aft"), "loss='aft'"),
        (GradientBoostingRegressor(method="line_search"), "method='line_search'"),
        (GradientBoostingRegressor(method="friedman"), "Exact splits"),
    ],
)
def test_what_needs_all_the_rows_is_refused_before_any_is_read(model, message):
    with pytest.raises(ValueError, match=f"{message}.* on a cluster"):
        model.fit(Cut(None), None)


def test_bad_rows_are_refused():
    X, y = make_table()
    model = GradientBoostingClassifier(n_estimators=1)
    mixed = Cut([X[:10].assign(size="large"), X[10:]])
    for table, labels, weights, message in [
        (
            cut(X),
            np.where(np.arange(N_ROWS) == 800, np.nan, 1),
            None,
            "one partition: y contains NaN",
        ),
        (cut(X), np.ones(N_ROWS), None, "only one class"),
        (cut(X), y > 0, np.zeros(N_ROWS), "All 3,000 sample weights are zero"),
        (Cut([X[:0]]), y > 0, None, "X has no rows"),
        (mixed, y > 0, None, "'size' mixes numbers and text"),
        (Cut([X[:10], X[10:].drop(columns="kind")]), y > 0, None, "other columns.*'kind'"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(table, labels, weights)
    with pytest.raises(ValueError, match="X_val is on a cluster, but X is not"):
        model.fit(X, y > 0, X_val=cut(X), y_val=y > 0)
