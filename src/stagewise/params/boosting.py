"""The parameters that every estimator takes."""

from collections.abc import Collection, Hashable, Mapping, Sized
from numbers import Integral
from typing import Any, Literal

import numpy as np

from stagewise.params.declaration import (
    AUTO,
    FLAG,
    FRACTION,
    NONE,
    Kind,
    declares_parameters,
    integer,
    number,
    param,
    words,
)
from stagewise.params.limits import MAX_ROUNDS, MAX_THREADS
from stagewise.params.scorers import SCORER, SCORERS

Auto = Literal["auto"]


def _is_object_with(value: Any, method: str) -> bool:
    return hasattr(value, method) and not isinstance(value, str | bytes | type)


def _is_list(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def _holds_folds(value: Any) -> bool:
    return _is_object_with(value, "__iter__") and not (isinstance(value, Sized) and not len(value))


@declares_parameters
class BoostingParams:
    """The parameters that every estimator takes."""

    method: str = param(
        "auto",
        'How trees are fitted. "newton" uses second-order gains and leaves. "friedman" fits a '
        "least-squares tree to the pseudo-residuals and gives each leaf its own value, as R's gbm "
        'does. "line_search" scales that tree by one searched step. "auto" is "line_search" for '
        'hinge loss, and otherwise "newton".',
        words("auto", "newton", "friedman", "line_search"),
    )
    n_estimators: int | Auto = param(
        "auto", 'Boosting rounds of one model, where more than two classes take a tree each. With '
        '"newton", "auto" blends several models whose rounds are chosen on held-out rows.',
        integer(1, MAX_ROUNDS), AUTO,
    )  # fmt: skip
    learning_rate: float | Auto = param(
        "auto", "Shrinkage applied to each tree.", number(allow_zero=False), AUTO
    )
    max_depth: int | Auto | None = param(
        "auto", "Most splits between a root and a leaf. None is no limit.", integer(1), NONE, AUTO
    )
    max_leaf_nodes: int | Auto | None = param(
        "auto",
        "Most leaves in a tree, which then grows best-first. A number lifts an automatic depth "
        "limit. None is no limit.",
        integer(2),
        NONE,
        AUTO,
    )
    min_samples_leaf: int | float | Auto = param(
        "auto",
        "Fewest rows in a leaf: a count, or a share of all rows.",
        integer(1),
        FRACTION,
        AUTO,
    )
    min_samples_split: int | float = param(
        2, "Fewest rows in a node that is split: a count, or a share of all rows.",
        integer(2), FRACTION,
    )  # fmt: skip
    min_hessian_leaf: float = param(
        0.0,
        "Least sum of hessians in a leaf, as XGBoost's min_child_weight. Under squared error that "
        "is the weight of its rows.",
        number(allow_zero=True),
    )
    min_impurity_decrease: float = param(
        0.0,
        "Least gain of a split, divided by the total weight of the rows. For a least-squares tree "
        "that is scikit-learn's weighted impurity decrease.",
        number(allow_zero=True),
    )
    l1_regularization: float = param(
        0.0,
        "L1 penalty on leaf values, as XGBoost's reg_alpha. It moves each sum of gradients this "
        "far towards zero.",
        number(allow_zero=True),
    )
    l2_regularization: float | Auto = param(
        "auto", "L2 penalty on leaf values, added to each sum of hessians.",
        number(allow_zero=True), AUTO,
    )  # fmt: skip
    subsample: float | Auto = param(
        "auto", "Chance that a row is used in a round.", number(allow_zero=False, most=1), AUTO
    )
    max_features: int | float | str | None = param(
        "auto",
        "Columns that each node may split on, drawn afresh for it: a count, a share or a rule. "
        "None is all of them.",
        integer(1),
        FRACTION,
        words("sqrt", "log2"),
        NONE,
        AUTO,
    )
    max_features_per_tree: int | float | str | None = param(
        None,
        "Columns that each tree may split on, as XGBoost's colsample_bytree: a count, a share or a "
        "rule. max_features draws from among them. None is all of them.",
        integer(1),
        FRACTION,
        words("sqrt", "log2"),
        NONE,
    )
    max_bins: int | Auto | None = param(
        "auto",
        "Most bins in a column, beside one for missing values. Up to 255 is fastest. None tries "
        "every distinct value.",
        integer(2),
        NONE,
        AUTO,
    )
    cv: Any = param(
        None,
        "Folds that choose the best round by held-out loss. A count splits the rows at random, "
        "with classes in proportion and groups whole.",
        integer(2),
        Kind("a scikit-learn splitter", lambda value: _is_object_with(value, "split")),
        Kind("(train, test) pairs of row positions", _holds_folds),
        NONE,
    )
    scoring: Any = param(
        None,
        'What chooses the best round on held-out rows, in place of the loss, such as "roc_auc". '
        'Higher is better. Of a list, the first decides. A ranker also takes "ndcg" or "ndcg@5", '
        'and a survival model "concordance".',
        SCORER,
        SCORERS,
        NONE,
    )
    n_iter_no_change: int | Auto | None = param(
        "auto",
        'Rounds without a better loss or scoring on X_val after which the fit ends. "auto" is 5 '
        "divided by the learning rate, and at least 10. None never ends it early. Without X_val, "
        "a number watches the folds of cv, or else the training loss. The default model applies "
        "it to its folds.",
        integer(1, MAX_ROUNDS),
        NONE,
        AUTO,
    )
    time_limit: float | None = param(
        None,
        "Seconds after which the fit ends with the best model so far. Compiling kernels on first "
        "use does not count.",
        number(allow_zero=False),
        NONE,
    )
    categorical_features: Any = param(
        "auto",
        "Columns of numbers to treat as unordered levels, such as integer codes: their names, "
        "their positions or a boolean mask. Text and categorical columns always are.",
        Kind("a list", _is_list),
        NONE,
        words("auto", "from_dtype"),
    )
    text_features: Any = param(
        "auto",
        "Columns whose words are used: their names, their positions or a boolean mask. "
        '"auto" finds prose, names and codes with parts. None reads text only as categories.',
        AUTO,
        Kind("a list", _is_list),
        NONE,
    )
    time_column: Any = param(
        "auto",
        "The column of dates or numbers that puts rows in time order. The default model then "
        "learns what carries forward, and a count for cv makes folds that test on later rows. "
        '"auto" lets the default model find it among the dates. None treats no column so.',
        AUTO,
        Kind("a name or position", lambda value: isinstance(value, Hashable)),
        NONE,
    )
    effort: str = param(
        "medium",
        'How hard the default model tries. "low" is several times as fast, for searches and '
        'wrappers. "high" takes about ten times as long, for the lowest loss.',
        words("low", "medium", "high"),
    )
    derived_inputs: bool = param(
        True,
        "Whether the default model may build inputs from several columns, such as ratios and pairs "
        "of categories. With False, each split reads one column.",
        FLAG,
    )
    monotonic_cst: Any = param(
        None,
        "Columns that the prediction may only rise with (1) or fall with (-1), while all others "
        "stay the same.",
        Kind("a dict by name or position", lambda value: isinstance(value, Mapping)),
        Kind("a list with an entry for each column", _is_list),
        NONE,
    )
    interaction_cst: Any = param(
        None,
        "Groups of columns that may act together: each path through a tree stays within one. "
        "Columns that no group names form one more.",
        Kind("a list of lists of names or positions", _is_list),
        words("pairwise", "no_interactions"),
        NONE,
    )
    warm_start: bool = param(
        False,
        "Whether fit adds rounds to the present model, until it has n_estimators.",
        FLAG,
    )
    random_state: int | np.random.RandomState | None = param(
        0,
        "Seed for making folds, sampling rows and columns, and ordering rows in target "
        "statistics. None draws a new one for each fit.",
        integer(0, None),
        Kind("a RandomState", lambda value: isinstance(value, np.random.RandomState)),
        NONE,
    )
    n_jobs: int | None = param(
        None,
        "Threads. None or -1 is all usable cores, -2 is all but one, and so on. It never changes "
        "the model.",
        integer(1, MAX_THREADS),
        Kind("a negative integer", lambda value: isinstance(value, Integral) and value < 0),
        NONE,
    )
    device: str = param("cpu", "Where training runs.", words("cpu"))
    verbose: bool | Auto = param(
        "auto",
        'Whether to show a progress bar on standard error. "auto" shows it in a terminal or a '
        "notebook, once a fit passes two seconds.",
        FLAG,
        AUTO,
    )
