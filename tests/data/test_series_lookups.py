"""Lookups keyed by one or two columns of levels or ids."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from derived_models import fit_on_schema
from numpy.testing import assert_array_equal
from workflows import WORKFLOWS

from stagewise.auto.union import unite
from stagewise.data.columns import CategoryColumn, OrderedColumn, TargetEncodedColumn
from stagewise.data.derived import Lookup
from stagewise.data.schema import Schema
from stagewise.data.source import open_source

STRIDE = 2**26
IDS = [0, 1, 2, 17, STRIDE // 2, STRIDE - 2]
# Beside a known id, several of these would add up to the key of a known pair.
STRAYS = [-0.0, 3, 0.5, 1 / STRIDE, 17 + 1e-9, -1, -2, -STRIDE, STRIDE, STRIDE + 1, 1e300, np.inf]
KEYED = [
    ("store", "item"),
    ("colour", "item"),
    ("store", "shop"),
    ("size", "colour"),
    *((name,) for name in ("store", "colour", "shop", "size")),
]


def fill(template, read):
    """Return a lookup with the keys and counts of some rows, and one arbitrary statistic."""
    found = template.read_keys(read)
    keys, counts = np.unique(found[~np.isnan(found)], return_counts=True)
    statistic = np.random.default_rng(0).permutation(len(keys) + 1)
    return replace(template, keys=keys, tables=np.array([[*counts, 0.0], statistic]))


@functools.cache
def fit_series():
    """Return a model with a lookup for each of `KEYED`, its table, and rows to try it on."""
    random, n_rows = np.random.default_rng(0), 800
    levels = {"colour": [*"rgb", None], "shop": [*"uvw"], "size": [*"SML"]}
    choices = {"store": [*IDS, np.nan], "item": IDS, **levels}
    X = pd.DataFrame({name: random.choice(some, n_rows) for name, some in choices.items()})
    special = {
        2: CategoryColumn(tuple("rgb")),
        3: TargetEncodedColumn(tuple("uvw"), tables=random.uniform(1, 9, (2, 5))),
        4: OrderedColumn(tuple("SML")),
    }
    schema = Schema(5, tuple(X), special)
    read = schema.reader(open_source(X))
    derived = [fill(Lookup.template(X.columns.get_indexer(names)), read) for names in KEYED]
    model = fit_on_schema(replace(schema, derived=tuple(derived)), X, n_estimators=60)
    assert model.forest_.gains(60)[-2 * len(KEYED) + 1 :: 2].all()
    pairs = np.array([*itertools.product([*IDS, *STRAYS, -np.inf, np.nan], repeat=2)])
    rows = X[: len(pairs)].assign(store=pairs[:, 0], item=pairs[:, 1])
    rows.loc[::7, "colour"], rows.loc[::9, "shop"], rows.loc[::11, "size"] = "new", None, "XL"
    return model, X, rows


@pytest.mark.parametrize("names", KEYED)
def test_only_a_known_key_finds_an_entry(names):
    model, X, rows = fit_series()
    lookup = model.schema_.derived[KEYED.index(names)]

    def list_entries(frame):
        entries = lookup.find_entries(model.schema_.reader(open_source(frame)))
        cells = frame[list(names)].astype(object)
        keys = cells.where(cells.notna(), None).itertuples(index=False, name=None)
        return list(zip(keys, entries.tolist(), strict=True))

    known, other = dict(list_entries(X)), len(lookup.keys)
    for key, entry in known.items():
        assert (entry == other) == (names[0] == "store" and key[0] is None)
    assert sorted(entry for entry in known.values() if entry != other) == [*range(other)]
    for key, entry in list_entries(rows):
        assert entry == known.get(key, other)


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_every_workflow(workflow, tmp_path):
    workflow(*fit_series(), tmp_path)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, {"limits": np.array([[0, 17.0], [0, 17]])}, "limits are wrong"),
        (5, {"limits": np.array([[np.inf, np.inf]])}, "limits are wrong"),
        (0, {"keys": np.array([0.5])}, "keys do not suit"),
        (0, {"keys": np.array([-1.0])}, "keys do not suit"),
        (0, {"keys": np.array([np.inf])}, "keys do not suit"),
        (1, {"keys": np.array([5.0 * STRIDE])}, "keys do not suit"),
        (5, {"keys": np.array([5.0])}, "keys do not suit"),
        (0, {"columns": np.arange(3), "shares": np.ones(3)}, "does not suit"),
    ],
)
def test_a_wrong_lookup_is_refused(place, change, message):
    schema = fit_series()[0].schema_
    lookup = replace(schema.derived[place], **change)
    with pytest.raises(ValueError, match=message):
        lookup.validate([schema.column(at) for at in lookup.columns.tolist()])


def test_lookups_of_the_same_columns_with_other_keys_stay_apart():
    X = fit_series()[1][["store", "item"]]
    schema, models = Schema(2, tuple(X), {}), []
    for some in X, X[:20]:
        lookup = fill(Lookup.template([0, 1]), schema.reader(open_source(some)))
        models.append(fit_on_schema(replace(schema, derived=(lookup,)), X, max_features=1.0))
    united, forests = unite([(model.schema_, model.forest_) for model in models])
    for model, forest in zip(models, forests, strict=True):
        expected = model.predict(X)
        model._adopt(replace(model._model, schema=united, forest=forest))
        assert_array_equal(model.predict(X), expected)
