"""The clock that leaves out compiling, and the default model's independence of it."""

import itertools
import time

import numpy as np
from numba.core import registry

from stagewise import GradientBoostingRegressor
from stagewise.clock import now
from stagewise.jit.compiler import Kernel


def test_a_kernel_inside_another_does_not_turn_the_clock_back(monkeypatch):
    def compile_nested(kernel, depth):
        return depth and kernel.compile(depth - 1)

    monkeypatch.setattr(registry.CPUDispatcher, "compile", compile_nested)
    monkeypatch.setattr(Kernel, "seconds_compiling", 0.0)
    kernel = Kernel(lambda: None, targetoptions={"nopython": True})
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", itertools.count().__next__)
        start = now()
        kernel.compile(9)
        assert now() >= start


def test_without_a_limit_the_default_model_does_not_depend_on_the_clock(monkeypatch):
    X = np.random.default_rng(0).normal(size=(100, 2))
    expected = GradientBoostingRegressor().fit(X, X[:, 0]).predict(X)
    monkeypatch.setattr("stagewise.auto.pilot.now", itertools.count(0, -1).__next__)
    assert np.array_equal(GradientBoostingRegressor().fit(X, X[:, 0]).predict(X), expected)
