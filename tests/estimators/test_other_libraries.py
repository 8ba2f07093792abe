"""The table of other libraries' names, against the real packages, and the errors made from it."""

import inspect
import json
import re

import numpy as np
import pytest
from sklearn.metrics import get_scorer_names
from tables import estimator, make_table

import stagewise
from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.cli.main import load_command, main
from stagewise.estimators.loading import ESTIMATORS
from stagewise.params.declaration import parameters_of
from stagewise.params.other_libraries import answer_name, read_libraries

X, Y = make_table(60, 3, 2)
LIBRARIES = read_libraries()
OURS = {name: one for kind in ESTIMATORS.values() for name, one in parameters_of(kind).items()}


def arguments_of(*functions):
    names = {name for one in functions for name in inspect.signature(one).parameters}
    return names - {"self", "kwargs", "X", "y", "data"}


def names_in(library):
    rows, none, unlisted = LIBRARIES[library]
    spelt = (row.names + row.also for row in rows if not row.values)
    return {*none, *unlisted}.union(*spelt)


def values_in(library, name):
    rows = LIBRARIES[library].rows
    return [
        value
        for row in rows
        if row.names[0] == name and row.values
        for value in row.values + row.also
    ]


def check_names(library, wrapped, others):
    """The table has no name that the package lacks, and all that its estimators take."""
    assert names_in(library) - wrapped - others == set()
    fit = arguments_of(GradientBoostingRegressor.fit)
    assert wrapped - names_in(library) - OURS.keys() - fit == set()


def test_lightgbms_names_and_values():
    lightgbm = pytest.importorskip("lightgbm")
    kinds = lightgbm.LGBMClassifier, lightgbm.LGBMRanker
    wrapped = arguments_of(*(one for kind in kinds for one in (kind, kind.fit, kind.predict)))
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    others = arguments_of(lightgbm.train, lightgbm.cv).union(*aliases.values())
    check_names("LightGBM", wrapped, others)
    for row in LIBRARIES["LightGBM"].rows:
        spellings = set(row.names + row.also) - {"eval_metric", "feval"}
        if not row.values and not row.call and len(spellings) > 1:
            assert any(spellings <= set(same) for same in aliases.values()), row
    for objective in values_in("LightGBM", "objective"):
        n_classes = 1 + bool(re.search("multi|softmax|^ov", objective))
        rows = lightgbm.Dataset(X, np.ones(60), group=[60])
        lightgbm.Booster({"objective": objective, "num_class": n_classes, "verbose": -1}, rows)


def test_xgboosts_names_and_values():
    xgboost = pytest.importorskip("xgboost", "3.4")  # The table lists that release's names.
    kinds = xgboost.XGBClassifier, xgboost.XGBRanker
    wrapped = arguments_of(xgboost.XGBModel, *(one for k in kinds for one in (k.fit, k.predict)))
    others = arguments_of(xgboost.train, xgboost.cv, xgboost.Booster.predict)
    rows = xgboost.DMatrix(X, Y)
    for objective in set(values_in("XGBoost", "objective")) - {"reg:linear"}:  # That one warns.
        needs = {
            "multi": "num_class",
            "reg:quantile": "quantile_alpha",
            "reg:expec": "expectile_alpha",
        }
        extra = {
            name: 1 + (name == "num_class") for start, name in needs.items() if start in objective
        }
        booster = xgboost.Booster({"objective": objective, **extra}, [rows])
        others |= set(re.findall(r'"(\w+)":', json.dumps(json.loads(booster.save_config()))))
    check_names("XGBoost", wrapped, others)


def test_catboosts_names():
    catboost = pytest.importorskip("catboost")
    kinds = catboost.CatBoostClassifier, catboost.CatBoostRanker
    wrapped = arguments_of(kinds[0], *(one for kind in kinds for one in (kind.fit, kind.predict)))
    check_names("CatBoost", wrapped, set())
    for loss in values_in("CatBoost", "loss_function"):
        assert hasattr(catboost.metrics, loss) or catboost._catboost.is_groupwise_metric(loss)


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_counterpart_exists(library):
    flags = {
        flag
        for name in ("fit", "predict")
        for one in load_command(name).params
        for flag in one.opts
    }
    for row in LIBRARIES[library].rows:
        assert not row.flag.startswith("--") or row.flag.split()[0] in flags
        for code in row.ours.split(" or ") if row.ours else ():
            name, mark, rest = re.match(r"(\w+)([(=]?)(.*)", code).groups()
            if name.startswith("GradientBoosting"):
                assert rest.split('"')[1] in getattr(stagewise, name)._losses
            elif name in ("fit", "predict"):
                method = getattr(GradientBoostingClassifier, name)
                assert set(re.findall(r"(\w+)=", rest)) <= arguments_of(method)
            elif mark == "(":
                assert name == "apply" or hasattr(GradientBoostingClassifier, name)
            elif mark:
                OURS[name].check(value := eval(rest, {"weight": 2}), True)
                assert name != "scoring" or value in get_scorer_names()
            else:
                assert name in OURS


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_name_is_accepted_and_each_is_answered(library):
    for name in names_in(library) - OURS.keys():
        answer = rf"no parameter '{name}'\..* {library}'s.* {name}(, use | has no counterpart)"
        with pytest.raises(TypeError, match=answer):
            GradientBoostingRegressor(**{name: 0.5})
        with pytest.raises(ValueError, match=answer):
            GradientBoostingRegressor().set_params(**{name: 0.5})


def test_all_the_names_of_a_call_are_answered_at_once():
    with pytest.raises(TypeError) as caught:
        GradientBoostingRegressor(colsample_bytree=0.5, objective="Quantile:alpha=0.9", max_dept=1)
    first, second, third = str(caught.value).splitlines()
    assert "use max_features_per_tree" in first
    assert 'loss="quantile"' in second
    assert "Did you mean 'max_depth'" in third


def test_a_name_with_two_meanings_gets_both():
    assert re.search("LightGBM's.*quantile.*XGBoost's.*l1_regularization", answer_name("alpha", 1))


@pytest.mark.parametrize(
    ("params", "answer"),
    [
        ({"loss": "l1"}, r'use GradientBoostingRegressor\(loss="absolute_error"\)\.$'),
        ({"loss": "count:poisson"}, 'loss="poisson"'),
        ({"loss": "MAPE"}, "no counterpart"),
        ({"max_depth": -1}, "use max_depth=None"),
        ({"verbose": -1}, "use verbose=False"),
    ],
)
def test_values(params, answer):
    with pytest.raises(ValueError, match=answer):
        estimator(**params).fit(X, Y)


def test_keywords_of_fit_and_predict():
    model = estimator(2).fit(X, Y)
    for method, keyword, answer in [
        (model.fit, "eval_set", r"use fit\(X_val=, y_val=\)"),
        (model.fit, "early_stopping_rounds", "use n_iter_no_change in the constructor"),
        (model.fit, "verbose", "Pass it to the constructor"),
        (model.fit, "base_margin", r"use fit\(offset=\)"),
        (model.fit, "ofset", "Did you mean 'offset'"),
        (model.predict, "base_margin", r"use predict\(offset=\)"),
        (model.predict, "validate_features", "no counterpart"),
        (model.predict_proba, "num_iteration", r"use predict\(n_trees=\)"),
    ]:
        with pytest.raises(TypeError, match=answer):
            method(X, *[Y] * (method == model.fit), **{keyword: 1})
    with pytest.raises(TypeError, match="positional"):
        model.predict(X, 3)


def test_their_callbacks_are_refused_before_training():
    stopping = pytest.importorskip("lightgbm").early_stopping(3)
    with pytest.raises(TypeError, match=r"LightGBM's.*n_iter_no_change"):
        estimator().fit(X, Y, callbacks=[stopping])


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        ("--num-leaves 3", "use --max-leaf-nodes."),
        ("--objective=l1", "use --loss absolute_error."),
        ("--loss reg:gamma", "use --loss gamma."),
        ("--eval_set more.csv", "use --validation."),
        ("--booster dart", "no counterpart."),
        ("--tweedie-powr 1.5", "Did you mean"),
    ],
)
def test_flags(flags, answer, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("x,y\n1,1.5\n2,2.5\n")
    with pytest.raises(SystemExit):
        main(["fit", str(tmp_path / "rows.csv"), "--target", "y", *flags.split()])
    assert answer in capsys.readouterr().err
