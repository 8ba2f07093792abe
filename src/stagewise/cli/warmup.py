"""`stagewise warmup`."""

import time
from typing import Any

import click
import numpy as np
from scipy import sparse

from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
)
from stagewise.files import replacing
from stagewise.jit import Array
from stagewise.jit.cache import cache_folder


@click.command()
def warmup() -> None:
    """Compile every kernel now, so that no later fit or prediction waits for one."""
    folder, start = cache_folder(), time.perf_counter()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "writable") as stream:  # `tempfile` can hang here on Windows.
            stream.write(b"yes")
        (folder / "writable").unlink(missing_ok=True)
    except OSError as error:
        raise click.ClickException(
            f"Cannot write to {folder}: {error.strerror}. Set NUMBA_CACHE_DIR to another folder."
        ) from error
    # Kernels differ by loss, by the input's precision, and by whether bins fit in a byte.
    for precision, n_classes in (np.float32, 2), (np.float64, 3):
        rows, labels = np.arange(300, dtype=precision)[:, np.newaxis], np.arange(300)
        binned = GradientBoostingClassifier(n_estimators=1).fit(rows, labels % n_classes)
        exact = GradientBoostingRegressor(method="friedman", n_estimators=1, max_depth=None)
        for model in binned, exact.fit(rows, labels):
            for some in rows, rows[:1]:
                model.predict(some)
                model.shap_interaction_values(some)
            model.partial_dependence(rows, 0)
    noise = np.random.default_rng(0).random((12_000, 3))  # Huge trees have a kernel of their own.
    for max_bins in 255, None:
        exact.set_params(max_bins=max_bins).fit(noise[:, :2], noise[:, 2]).predict(noise[:, :2])
    texts = {"text": np.arange(4000).astype(str).astype("U2")}
    GradientBoostingRegressor(n_estimators=1).fit(texts, texts["text"].astype(float)).predict(texts)
    notes = {"text": np.array([f"note {at % 7} of {at % 11} for {at}" for at in range(300)])}
    GradientBoostingRegressor(n_estimators=1).fit(notes, labels % 7).predict(notes)
    GradientBoostingRegressor(n_estimators=1).fit(sparse.eye_array(30), labels[:30])
    for max_bins in 255, None:  # The default model's trees hold a value for each class.
        blend = GradientBoostingClassifier(max_bins=max_bins, max_leaf_nodes=300, learning_rate=1)
        blend.fit(rows, labels % 3, X_val=rows, y_val=labels % 3, callbacks=lambda at: at.round > 7)
        blend.partial_dependence(rows, 0)
        blend.predict_proba(rows)
    GradientBoostingRegressor(effort="low", learning_rate=1).fit(rows, labels)  # Symmetric trees.
    scored = GradientBoostingClassifier(n_estimators=2, cv=2, scoring="roc_auc")
    scored.fit(rows, labels % 2).fit(rows, labels % 2, sample_weight=labels + 1)
    wide = noise.reshape(-1, 30)  # With few columns, a background needs no kernel of its own.
    model = GradientBoostingRegressor(n_estimators=3).fit(wide, wide.sum(axis=1))
    model.shap_values(wide[:1], background=wide[:1])
    _fit_every_loss(rows, labels)
    click.echo(f"Kernels are ready in {folder} ({time.perf_counter() - start:.1f} s).")


def _fit_every_loss(rows: Array, numbers: Array) -> None:
    times = np.column_stack([numbers + 1, numbers % 2])
    tasks: list[tuple[Any, Array, dict[str, Array]]] = [
        (GradientBoostingRegressor, numbers + 1, {}),
        (GradientBoostingClassifier, numbers % 2, {}),
        (GradientBoostingRanker, numbers % 3, {"groups": numbers // 10}),
        (GradientBoostingSurvival, times, {}),
        (GradientBoostingSurvival, np.ceil(times / [30, 1]), {}),  # Ties have their own kernels.
    ]
    for kind, y, more in tasks:
        for loss in kind._losses:
            model = kind(loss=loss, n_estimators=2, cv=2, monotonic_cst=[1])
            model.fit(rows, y, **more).evaluate(rows, y, **more)
