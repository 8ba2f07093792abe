"""What `fit` reports and stops on, its messages, and `show`, `drift` and `explain --reasons`."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

from stagewise import GradientBoostingClassifier, load
from stagewise.cli.messages import name_flags

FIT = "fit loans.csv --target status --out model.json --n-estimators 30"


def make_loans(n_rows, seed):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "debt": random.normal(size=n_rows).round(3),
            "noise": random.normal(size=n_rows).round(3),
            "postcode": random.choice(["01234", "20000", "30000"], n_rows),
            "opened": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.integers(28, size=n_rows), "D"),
        }
    )
    risk = X["debt"] + (X["postcode"] == "20000") + random.normal(size=n_rows)
    return X.assign(status=np.where(risk > 1, "late", "fine"))


LOANS, LATER = make_loans(400, 0), make_loans(200, 1)


@pytest.fixture(autouse=True)
def files(run):
    LOANS.to_csv("loans.csv", index=False, date_format="%d/%m/%Y")
    LATER.to_csv("later.csv", index=False, date_format="%d/%m/%Y")


def succeed(run, command):
    status, output, messages = run(command)
    assert status == 0, messages
    return output


def read_figure(output, name):
    return pytest.approx(float(re.search(rf"^{name}: (.*)", output, re.MULTILINE)[1]), abs=6e-5)


def test_fit_reports_out_of_fold_results_or_none(run):
    LOANS.assign(size=(weights := np.arange(400) % 3)).to_csv("loans.csv", index=False)
    output, kept = succeed(run, f"{FIT} --cv 3 --weight size"), weights > 0
    chances = load("model.json").oof_prediction_[kept, 1]
    auc = roc_auc_score(LOANS["status"][kept], chances, sample_weight=weights[kept])
    assert auc == read_figure(output, "Out-of-fold AUC")
    assert "AUC" not in (output := succeed(run, FIT))
    assert "Add --cv 5" in output


def test_a_validation_file_is_read_as_the_training_file_was(run):
    # Alone, these codes would be numbers, and these dates could have the month first.
    rows = LATER[(LATER["postcode"] != "01234") & (LATER["opened"].dt.day <= 12)]
    written = rows.assign(status=rows["status"].str.upper(), spare=1).iloc[:, ::-1]
    written.rename(columns=str.title).to_csv("later.csv", index=False, date_format="%d/%m/%Y")
    output = succeed(run, f"{FIT} --validation later.csv --n-iter-no-change 3")
    X, y = LOANS.drop(columns="status"), LOANS["status"]
    expected = GradientBoostingClassifier(n_estimators=30, n_iter_no_change=3)
    expected.fit(X, y, X_val=rows[X.columns], y_val=rows["status"])
    assert_array_equal(load("model.json").validation_loss_, expected.validation_loss_)
    auc = roc_auc_score(rows["status"], expected.predict_proba(rows)[:, 1])
    assert auc == read_figure(output, "Validation AUC")
    assert succeed(run, f"{FIT} --validation later.csv --test-size 0.2").startswith("Held-out")


def test_early_stopping_never_watches_the_training_loss(run):
    status, output, messages = run(f"{FIT}0 --n-iter-no-change 5")
    model = load("model.json")
    assert (status, "watches 5 folds" in messages, "Out-of-fold" in output) == (0, True, True)
    assert model.best_iteration_ == model.cv_loss_.argmin() + 1 <= model.n_estimators_ < 100
    succeed(run, FIT)
    assert "Pass --validation" in run(f"{FIT}0 --n-iter-no-change 5 --warm-start")[2]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--max-depth 0", "Error: --max-depth must be"),
        ("--huber-delta 2 --class-weight balanced", "--huber-delta is not for --task classif"),
        ("--threshold f1", "Set --cv, pass --validation, or use --n-estimators auto.\n"),
        ("--monotonic-cst max_depth=1", "--monotonic-cst names 'max_depth', which is neither"),
        ("--validation loans.csv", "names the training file"),
        ("--validation other.csv", "In the --validation file: the target has 200 labels"),
        ("--validation other.csv --report other.csv", "would overwrite an input"),
    ],
)
def test_messages_name_flags(run, flags, said):
    LATER.assign(status="unknown").to_csv("other.csv", index=False)
    status, _, messages = run(f"{FIT} {flags}")
    assert status == 1
    assert said in messages


def test_names_of_columns_and_files_are_not_reworded():
    for text in "Column 'y' holds \"X's cv\".", "n_jobs.csv has no rows.", "Cannot write a/y/X.":
        assert name_flags(text) == text
    assert name_flags("my cv y.csv is empty.", ["fit", "a/my cv y.csv"]) == "my cv y.csv is empty."


def test_show_prints_the_threshold_the_score_and_an_additive_models_points(run):
    costs = "--threshold false_positive=1 --threshold false_negative=4"
    succeed(run, f"{FIT} --max-depth 1 --cv 3 --scoring roc_auc {costs}")
    output, model = succeed(run, "show model.json"), load("model.json")
    for said in (
        "Task: classification of 'status', from 400 rows.",
        "Threshold: 0.2 on the probability of 'late', from costs of 1 for a false positive and 4",
        f"roc_auc, at round {model.best_iteration_}: cross-validation {model.cv_score_.max():.4g}.",
        "Period: 'opened' from about 2020-01-01",
        succeed(run, "show model.json --scorecard"),
        str(model.scorecard()),
    ):
        assert said in output
    succeed(run, "show model.json --out points.csv")
    assert_allclose(pd.read_csv("points.csv")["points"], model.scorecard().to_frame()["points"])
    succeed(run, f"{FIT} --cv 3 --threshold f1")
    assert "tuned for f1" in (output := succeed(run, "show model.json"))
    assert "Scorecard" not in output
    assert "Fit it with --max-depth 1 or" in run("show model.json --scorecard")[2]


def test_drift_needs_no_target_and_can_fail_a_script(run):
    succeed(run, f"{FIT} --cv 3")
    expected = load("model.json").drift(LATER)
    assert succeed(run, "drift model.json later.csv --check") == f"{expected}\n"
    LATER.drop(columns="status").assign(debt=None).to_parquet("later.parquet")
    assert "Drifted: 'debt'." in succeed(run, "drift model.json later.parquet")
    assert run("drift model.json later.parquet --check")[0] == 3


@pytest.mark.parametrize(
    ("targets", "flags", "options"),
    [
        ("status", "--towards FINE", {"towards": "fine"}),
        ("postcode", "--lower", {"lower": True}),
        ("debt --target noise", "", {}),
    ],
)
def test_explain_writes_a_line_of_reasons_for_each_row(run, targets, flags, options):
    succeed(run, FIT.replace("status", targets))
    output = succeed(run, f"explain model.json later.csv --reasons 2 --id opened {flags}")
    written, model = pd.read_csv(io.StringIO(output), dtype=str), load("model.json")
    found = model.reasons(LATER, 2, **options)
    assert len(written) == 200
    assert written.filter(like="reason").count().sum() == len(found)
    for row, output_name, rank, column, value, contribution in found.rows():
        line, ending = written.loc[row], f"_{rank}" + f"_{output_name}" * (not options)
        assert (line[f"reason{ending}"], line[f"value{ending}"].lstrip("'")) == (column, value)
        assert float(line[f"contribution{ending}"]) == pytest.approx(contribution)
        assert not options or line["class"] == output_name
