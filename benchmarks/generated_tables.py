"""Tables that mix awkward traits at random. Each is a pure function of its seed.

Training and test rows come from one population. Only the training rows may then be given copies,
wild targets, one very heavy row or a sorted order. The peers' cached losses are keyed by a digest
of this file, so any edit makes them be computed again.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

TEST_ROWS = 4000
# The fewest and most training rows of each band, and its share of the tables.
_SIZES = {
    (50, 300): 0.32,
    (300, 3000): 0.50,
    (3000, 10_000): 0.115,
    (10_000, 30_000): 0.035,
    (30_000, 70_000): 0.02,
    (100_000, 100_000): 0.01,
}
# The standard deviation of the signal, in standard deviations of the noise.
_SIGNALS = {"pure noise": 0.0, "high noise": 0.4, "medium noise": 1.3, "low noise": 5.0}


class Rows(NamedTuple):
    """Inputs, with targets and any weights of shape (n_rows,)."""

    X: pd.DataFrame
    y: np.ndarray
    weights: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Rows":
        """Return copies of the rows at the positions `rows`."""
        weights = None if self.weights is None else self.weights[rows]
        return Rows(self.X.iloc[rows].reset_index(drop=True), self.y[rows], weights)


class GeneratedTable(NamedTuple):
    """A task ("regression", "counts" or "classes"), its rows, and a line that lists its traits.

    `originals` gives copies of a training row one number, and `corrupted` marks the training rows
    whose target was overwritten. Both have shape (n_training_rows,). Classes are 0, 1, 2 and so on.
    """

    seed: int
    task: str
    train: Rows
    test: Rows
    originals: np.ndarray
    corrupted: np.ndarray
    traits: str


def count_rows(seed: int) -> int:
    """Return the number of training rows of the table `seed`, without generating it."""
    random = np.random.default_rng([seed, 0])
    return round(_log_uniform(random, *_choose(random, _SIZES)))


def generate_table(seed: int) -> GeneratedTable:
    """Return the table `seed`."""
    random, n_rows = np.random.default_rng([seed, 1]), count_rows(seed)
    task = _choose(random, {"regression": 0.45, "counts": 0.17, "classes": 0.38})
    traits = [task, f"{n_rows:,} rows"]
    originals = _draw_copies(random, n_rows, traits)
    n_distinct = originals.max() + 1
    n_drawn = n_distinct + TEST_ROWS

    is_discrete = random.random() < 0.1
    numbers, categories = _draw_columns(random, n_distinct, is_discrete, traits)
    y = _draw_target(random, task, numbers, categories, n_distinct, traits)
    weights = _draw_weights(random, [*numbers, *categories][0], traits)
    X = _make_frame(random, numbers, categories, traits)
    _spoil_inputs(random, X, y, traits)
    if not is_discrete:
        _add_ids(random, X, traits)
    corrupted = _corrupt_targets(random, task, y, n_distinct, traits)

    if random.random() < 0.1:
        traits.append("sorted by target")
        originals = originals[np.argsort(y[originals], kind="stable")]
    drawn = Rows(X, y, weights)
    train, test = drawn.take(originals), drawn.take(np.arange(n_distinct, n_drawn))
    description = ", ".join(traits)
    return GeneratedTable(seed, task, train, test, originals, corrupted[originals], description)


def _choose(random: Generator, chances: dict[Any, float]) -> Any:
    return list(chances)[random.choice(len(chances), p=list(chances.values()))]


def _log_uniform(random: Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0)


def _draw_copies(random: Generator, n_rows: int, traits: list[str]) -> np.ndarray:
    """Return, for each of the `n_rows` training rows, the distinct row that it is a copy of."""
    kind = _choose(random, {None: 0.85, "even": 0.08, "uneven": 0.07})
    if kind is None:
        return np.arange(n_rows)
    n_distinct = max(30, n_rows // random.integers(2, 5))
    traits.append(f"{kind} copies of {n_distinct:,} rows")
    if kind == "even":
        return np.arange(n_rows) % n_distinct
    chances = random.dirichlet(np.full(n_distinct, 0.5))
    extra = random.choice(n_distinct, n_rows - n_distinct, p=chances)
    return random.permutation(np.r_[np.arange(n_distinct), extra])


def _draw_columns(
    random: Generator, n_distinct: int, is_discrete: bool, traits: list[str]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return numeric columns and columns of level codes, each of shape (n_drawn,)."""
    n_drawn = n_distinct + TEST_ROWS
    if is_discrete:
        traits.append("discrete")
        numbers = [
            random.integers(random.integers(2, 6), size=n_drawn).astype(float)
            for _ in range(random.integers(0, 3))
        ]
        n_categories, most_levels = random.integers(1, 4), 8
    else:
        is_wide = n_distinct < 3000 and random.random() < 0.06
        n_numbers = random.integers(15, 41) if is_wide else random.integers(1, 9)
        shared = random.normal(size=n_drawn) * _choose(random, {0.0: 0.6, 0.7: 0.25, 2.0: 0.15})
        numbers = [_draw_number(random, shared) for _ in range(n_numbers)]
        n_categories = _choose(random, {0: 0.3, 1: 0.33, 2: 0.22, 3: 0.1, 4: 0.05})
        most_levels = min(5000, n_distinct)
    levels = [round(_log_uniform(random, 2, most_levels)) for _ in range(n_categories)]
    if levels and not is_discrete and random.random() < 0.4:
        levels[0] = round(_log_uniform(random, most_levels / 10, most_levels))
    skews = [_choose(random, {0.0: 0.45, 0.7: 0.3, 1.3: 0.25}) for _ in levels]
    categories = []
    for n_levels, skew in zip(levels, skews, strict=True):
        chances = random.permutation(np.arange(1.0, n_levels + 1) ** -skew)  # Zipf's law.
        categories.append(random.choice(n_levels, n_drawn, p=chances / chances.sum()))
    traits.append(f"{len(numbers)} numbers")
    if levels:
        names = [f"{n}{' skewed' if skew else ''}" for n, skew in zip(levels, skews, strict=True)]
        traits.append(f"levels [{'; '.join(names)}]")
    return numbers, categories


def _draw_number(random: Generator, shared: np.ndarray) -> np.ndarray:
    """Return a column that is correlated with the others through `shared`, of the same shape."""
    normal = _standardise(shared + random.normal(size=len(shared)))
    kind = _choose(
        random, {"normal": 0.35, "uniform": 0.2, "skewed": 0.15, "rounded": 0.2, "flag": 0.1}
    )
    if kind == "uniform":
        return normal.argsort().argsort() / len(normal)
    if kind == "skewed":
        return np.exp(0.7 * normal)
    if kind == "rounded":
        return np.round(normal * _log_uniform(random, 1, 30))
    if kind == "flag":
        return (normal > random.uniform(0, 1.5)).astype(float)
    return normal


def _draw_effect(random: Generator, column: np.ndarray) -> np.ndarray:
    """Return a function of `column` with mean 0 and variance 1. Integers are level codes."""
    if column.dtype.kind == "i":
        n_levels = column.max() + 1
        effects = random.normal(size=n_levels)
        kind = _choose(random, {"normal": 0.65, "two groups": 0.2, "few levels": 0.15})
        if kind == "two groups":
            effects = np.sign(effects)
        elif kind == "few levels":
            effects *= random.permutation(n_levels) <= n_levels // 10
        return _standardise(effects[column])
    x = _standardise(column)
    shapes = {
        "line": x,
        "step": (x > random.uniform(-0.8, 0.8)).astype(float),
        "wave": np.sin(random.uniform(1, 3) * x + random.uniform(0, 6)),
        "bend": np.abs(x - random.uniform(-0.5, 0.5)),
    }
    shape = _choose(random, {"line": 0.5, "step": 0.15, "wave": 0.15, "bend": 0.2})
    return random.choice([-1, 1]) * _standardise(shapes[shape])


def _draw_signals(
    random: Generator, columns: list[np.ndarray], n_outputs: int, traits: list[str]
) -> np.ndarray:
    """Return signals of shape (n_drawn, n_outputs). A strong column adds to a variance of 1."""
    useful = random.random(len(columns)) < random.uniform(0.2, 1)
    useful[random.integers(len(columns))] = True
    terms = [[columns[at]] for at in np.flatnonzero(useful)]
    form = _choose(random, {"additive": 0.45, "interacting": 0.4, "only interacting": 0.15})
    if form == "additive" or len(columns) == 1:
        traits.append("additive")
    else:
        # Categories are fewer than numbers, and would seldom meet if all had one chance.
        chances = np.array([3.0 if column.dtype.kind == "i" else 1.0 for column in columns])
        pairs = [
            random.choice(len(columns), 2, replace=False, p=chances / chances.sum())
            for _ in range(random.integers(1, 4))
        ]
        if form == "only interacting":
            terms, useful[:] = [], False
        terms += [[columns[first], columns[second]] for first, second in pairs]
        useful[np.concatenate(pairs)] = True
        kinds = np.array(["category" if c.dtype.kind == "i" else "number" for c in columns])
        names = sorted({" x ".join(sorted(kinds[pair])) for pair in pairs})
        traits.append(f"{form} [{'; '.join(names)}]")
    sizes = random.lognormal(0, 0.7, len(terms))
    strong = random.integers(len(columns))
    strength = _log_uniform(random, 3, 15) if random.random() < 0.25 else 0.0
    if strength:
        traits.append(f"one column {strength:.0f} times stronger")
        useful[strong] = True
    if not useful.all():
        traits.append(f"{np.sum(~useful)} useless")

    def draw_signal() -> np.ndarray:
        products = [np.prod([_draw_effect(random, c) for c in term], axis=0) for term in terms]
        weak = _standardise(np.sum(sizes[:, None] * products, axis=0))
        return weak + strength * _draw_effect(random, columns[strong])

    return np.column_stack([draw_signal() for _ in range(n_outputs)])


def _draw_target(
    random: Generator,
    task: str,
    numbers: list[np.ndarray],
    categories: list[np.ndarray],
    n_distinct: int,
    traits: list[str],
) -> np.ndarray:
    """Return targets of shape (n_drawn,), of which the first `n_distinct` are for training."""
    n_classes = _choose(random, {2: 0.66, 3: 0.17, 4: 0.08, 5: 0.05, 8: 0.04})
    n_classes = min(n_classes, n_distinct // 10) if task == "classes" else 0
    n_outputs = n_classes if n_classes > 2 else 1
    noise = _choose(random, dict(zip(_SIGNALS, (0.07, 0.25, 0.4, 0.28), strict=True)))
    traits.append(noise)
    columns, signal_traits = [*numbers, *categories], traits if _SIGNALS[noise] else []
    signals = _SIGNALS[noise] * _draw_signals(random, columns, n_outputs, signal_traits)
    if task == "regression":
        return _draw_amounts(random, signals[:, 0], columns[0], traits)
    if task == "counts":
        return _draw_counts(random, signals[:, 0], n_distinct, traits)
    return _draw_classes(random, signals, n_classes, n_distinct, traits)


def _draw_amounts(
    random: Generator, signal: np.ndarray, column: np.ndarray, traits: list[str]
) -> np.ndarray:
    kind = _choose(random, {"normal": 0.55, "heavy-tailed": 0.15, "skewed": 0.15, "uneven": 0.15})
    errors = {
        "normal": random.normal(size=len(signal)),
        "heavy-tailed": random.standard_t(5, len(signal)),
        "skewed": random.exponential(size=len(signal)),
        "uneven": random.normal(size=len(signal)) * np.exp(np.tanh(_standardise(column))),
    }
    traits.append(f"{kind} errors")
    level = _choose(random, {0: 0.5, 10: 0.35, 1000: 0.15})
    return _log_uniform(random, 0.01, 10_000) * (level + signal + _standardise(errors[kind]))


def _draw_counts(
    random: Generator, signal: np.ndarray, n_distinct: int, traits: list[str]
) -> np.ndarray:
    mean = _log_uniform(random, max(0.05, 15 / n_distinct), 30)
    traits.append(f"mean {mean:.2g}")
    # The log of the rate is bounded, or a handful of rows would hold all the counts.
    rates = np.exp(3 * np.tanh(signal / max(9, 2 * signal.std())))
    if random.random() < 0.25:
        traits.append("overdispersed")
        rates *= random.gamma(2, size=len(rates))
    return random.poisson(mean * rates / rates.mean()).astype(float)


def _draw_classes(
    random: Generator, signals: np.ndarray, n_classes: int, n_distinct: int, traits: list[str]
) -> np.ndarray:
    shares = np.ones(n_classes)
    if random.random() < 0.45:
        shares = random.permutation(np.geomspace(1, _log_uniform(random, 0.01, 0.4), n_classes))
    shares = np.maximum(shares / shares.sum(), 6 / n_distinct)
    traits.append(f"{n_classes} classes (rarest {shares.min() / shares.sum():.0%})")
    if n_classes == 2:
        signals = np.column_stack([np.zeros(len(signals)), 1.8 * signals])  # A logistic's spread.
    # The highest score after Gumbel noise is a draw from the softmax of the signals.
    scores = signals + random.gumbel(size=signals.shape)
    for _ in range(3):
        for at, share in enumerate(shares / shares.sum()):
            margins = scores[:, at] - np.delete(scores, at, axis=1).max(axis=1)
            scores[:, at] -= np.quantile(margins, 1 - share)
    # No library can predict a class that it never saw.
    while np.bincount(scores[:n_distinct].argmax(axis=1), minlength=n_classes).min() < 2:
        scores += 0.1 * scores.std() * random.normal(size=scores.shape)
    return scores.argmax(axis=1)


def _draw_weights(random: Generator, column: np.ndarray, traits: list[str]) -> np.ndarray | None:
    kind = _choose(
        random, {None: 0.78, "whole": 0.05, "skewed": 0.08, "by a column": 0.05, "one huge": 0.04}
    )
    if kind is None:
        return None
    traits.append(f"weights ({kind})")
    if kind == "whole":
        return random.integers(1, 6, len(column)).astype(float)
    if kind == "skewed":
        return _log_uniform(random, 0.01, 100) * random.lognormal(0, 1, len(column))
    if kind == "by a column":
        return np.exp(1.5 * np.tanh(_standardise(column)))
    return np.r_[_log_uniform(random, 100, 10_000), np.ones(len(column) - 1)]


def _make_frame(
    random: Generator, numbers: list[np.ndarray], categories: list[np.ndarray], traits: list[str]
) -> pd.DataFrame:
    """Return the columns in a random order and in any unit, with level codes as text."""
    columns = [_log_uniform(random, 0.01, 1000) * number for number in numbers]
    columns += [np.char.add("level ", codes.astype(str)).astype(object) for codes in categories]
    order = random.permutation(len(columns))
    X = pd.DataFrame({f"x{place}": columns[at] for place, at in enumerate(order)})
    if numbers and random.random() < 0.05:
        traits.append("a constant and a repeated column")
        X["constant"], X["repeated"] = 1.0, columns[0]
    return X


def _spoil_inputs(random: Generator, X: pd.DataFrame, y: np.ndarray, traits: list[str]) -> None:
    """Put outliers and missing values into `X`, in training and test rows alike."""
    numeric = X.select_dtypes("number").columns
    if len(numeric) and random.random() < 0.15:
        traits.append("input outliers")
        share = _log_uniform(random, 0.001, 0.03)
        for name in numeric:
            far = random.choice([-1, 1], len(X)) * _log_uniform(random, 30, 1e5) * X[name].std()
            X[name] = X[name].mask(random.random(len(X)) < share, far)
    kind = _choose(random, {None: 0.7, "at random": 0.2, "by target": 0.1})
    if kind is None:
        return
    share = _log_uniform(random, 0.02, 0.5)
    traits.append(f"{share:.0%} missing {kind}")
    chances = share * (np.where(y > y.mean(), 1.4, 0.6) if kind == "by target" else 1.0)
    for name in random.choice(X.columns, random.integers(1, X.shape[1] + 1), replace=False):
        X[name] = X[name].mask(random.random(len(X)) < chances)


def _add_ids(random: Generator, X: pd.DataFrame, traits: list[str]) -> None:
    kind = _choose(random, {None: 0.82, "running": 0.1, "text": 0.08})
    if kind is not None:
        traits.append(f"{kind} id")
    if kind == "running":
        X["row_id"] = np.arange(1, len(X) + 1)
    elif kind == "text":
        X["reference"] = [f"R{number:06d}" for number in random.permutation(len(X))]


def _corrupt_targets(
    random: Generator, task: str, y: np.ndarray, n_distinct: int, traits: list[str]
) -> np.ndarray:
    """Overwrite a few of the first `n_distinct` targets in `y`, and return a mask of them."""
    corrupted = np.zeros(len(y), bool)
    if task == "classes" or random.random() >= 0.15:
        return corrupted
    n_wild = 1 if random.random() < 0.5 else max(1, round(random.uniform(0, 0.01) * n_distinct))
    distance = _log_uniform(random, 10, 1000)
    traits.append(f"{n_wild} wild targets at {distance:.0f} deviations")
    corrupted[random.choice(n_distinct, n_wild, replace=False)] = True
    jumps = distance * y.std() * random.uniform(0.5, 1.5, n_wild)
    y[corrupted] += np.ceil(jumps) if task == "counts" else random.choice([-1, 1], n_wild) * jumps
    return corrupted
