"""A table's memory is let go of at once, without waiting for the garbage collector."""

import gc
import weakref

import numpy as np
import pytest
from tables import estimator, make_mixed


@pytest.mark.parametrize("params", [{}, {"cv": 2}, {"n_estimators": "auto", "learning_rate": 0.5}])
def test_no_cycle_holds_the_columns_of_a_fit_or_a_prediction(params):
    frame, y = make_mixed(300)
    model = estimator(**params).fit(frame, y)  # Compiling leaves cycles of its own.
    for use in model.fit, model.evaluate, lambda X, y: model.predict(X):
        X = {name: np.array(frame[name]) for name in frame}
        column = weakref.ref(X["size"])
        gc.disable()
        try:
            use(X, y)
            del X
            assert column() is None
        finally:
            gc.enable()
