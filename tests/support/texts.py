"""Tables with columns of text."""

import itertools

import numpy as np
import pandas as pd

FILLER = ["red", "blue", "door", "lamp", "river", "stone", "paper", "cloud", "train", "apple"]
RANKS = {"junior": -2.0, "associate": -1.0, "senior": 1.0, "lead": 2.0, "principal": 3.0}
FIELDS = {"data": 1.0, "sales": -1.0, "legal": 2.0, "support": -2.0}
ROLES = {"engineer": 1.5, "analyst": 0.0, "manager": 2.5, "clerk": -2.5}
TITLES = {
    f"{rank} {field} {role}": RANKS[rank] + FIELDS[field] + ROLES[role]
    for rank, field, role in itertools.product(RANKS, FIELDS, ROLES)
}


def make_sentences(n_rows, seed=0, words=FILLER, length=7, space=" "):
    return [space.join(row) for row in np.random.default_rng(seed).choice(words, (n_rows, length))]


def make_messages(n_rows, seed=0, words=FILLER, verdicts=("refund", "thanks"), space=" "):
    """Return sentences beside a useless number, and a signal of ±1 that one word gives."""
    random = np.random.default_rng(seed + 100)
    good = random.integers(2, size=n_rows)
    halves = (make_sentences(n_rows, seed + at, words, 4, space) for at in (0, 50))
    cells = [space.join([a, verdicts[k], b]) for a, b, k in zip(*halves, good, strict=True)]
    return pd.DataFrame({"message": cells, "x": random.normal(size=n_rows)}), 2.0 * good - 1


def make_jobs(n_rows, titles=tuple(TITLES), seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"title": random.choice(titles, n_rows), "years": random.normal(size=n_rows)})
    return X, (X.title.map(TITLES) + X.years + 0.3 * random.normal(size=n_rows)).to_numpy()
