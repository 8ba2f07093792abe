"""Chooses a recipe by forward validation, one change at a time.

A few periods are little evidence, so a change must win by a margin.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.data.derived import Lookup
from stagewise.forecast.backtest import Backtest, Recipe, Trial
from stagewise.forecast.relevance import Inputs, TimeInputs
from stagewise.forecast.trend import Trend
from stagewise.threads import Threads

_MARGIN, _WIDE_MARGIN = 0.01, 0.05
"""As shares of the loss. Folds have seen fewer years than the whole, and so underrate seasons."""
_CHANCE = 0.7
"""What chance gains on one row. It falls with the root of their number."""
_YEARS_FOR_MONTHS = 2
_HALF_LIVES = 0.3, 0.1, 0.03


class Freedom(NamedTuple):
    """What a recipe may do."""

    has_trend: bool
    interacts: bool
    """Whether the trend may differ between rows."""
    has_stages: bool
    """Whether trees may be trained on what a trend leaves, with weights and without the instant."""


class Step(NamedTuple):
    """One pilot's turn in backfitting."""

    recipe: Recipe
    reset: Callable[[Trend], Trend] | None = None
    """What the trend forgets first."""

    def run(self, backtest: Backtest, earlier: Trial | None, is_final: bool = False) -> Trial:
        """Go on from an `earlier` trial."""
        if earlier and earlier.trend and self.reset:
            earlier = earlier._replace(trend=self.reset(earlier.trend))
        return backtest.run(self.recipe, earlier, is_final)


class Choice(NamedTuple):
    """The steps to a recipe, and what each backtest made of them."""

    steps: list[Step]
    trials: Sequence[Trial]

    @property
    def recipe(self) -> Recipe:
        return self.steps[-1].recipe

    def fit_trend(self, backtest: Backtest) -> Trend | None:
        """Take the same steps on other rows, and return the trend that they come to."""
        trial = None
        for step in *self.steps, Step(self.recipe):
            trial = step.run(backtest, trial, is_final=True)
        return None if trial is None or trial.trend is None else trial.trend.anchored()

    def gain_over(self, other: "Choice") -> float:
        """Return the share by which its losses are lower. Later folds count more."""
        losses, others = (np.array([one.loss for one in side.trials]) for side in (self, other))
        gains = 2 * (others - losses) / np.maximum(np.abs(others) + np.abs(losses), 1e-300)
        return float(np.average(gains, weights=np.arange(len(gains)) + 2))


@dataclass
class RecipeSearch:
    """A greedy search, which starts from a trend in the place of the raw instant."""

    context: FitContext
    backtests: Sequence[Backtest]
    inputs: TimeInputs
    freedom: Freedom
    threads: Threads
    deadline: Deadline
    best: Choice = field(init=False)

    def run(self) -> Choice:
        """Return the best recipe, or the usual model's unless one is clearly better."""
        inputs = self.inputs
        # In under a year the month only tells the time, and at New Year it would turn that back.
        months = inputs.parts("month") if inputs.n_years < 1 else frozenset()
        usual = self._try(None, Step(Recipe(inputs.extra_parts | months)))
        if self.deadline.has_passed or not self.freedom.has_trend:
            return usual
        # In a short period the month tells the time, and would hide the form of the trend.
        months = inputs.parts("month") if inputs.n_years < _YEARS_FOR_MONTHS else frozenset()
        hidden = inputs.instant | months | inputs.parts("day of month", "day of year")
        self.best = self._try(None, *[Step(Recipe(hidden, has_trend=True))] * 2)
        for margin, *steps in self._propose():
            if self.deadline.has_passed:
                break
            if steps[0].recipe != self.best.recipe:
                choice = self._try(self.best, *steps)
                self.best = choice if choice.gain_over(self.best) > margin else self.best
        if not self.freedom.has_stages:
            self.best = self._try(self.best, self._show(inputs.instant))
        margin = _CHANCE / sum(len(backtest.test) for backtest in self.backtests) ** 0.5
        return self.best if self.best.gain_over(usual) > margin else usual

    def _try(self, earlier: Choice | None, *steps: Step) -> Choice:
        def run(number: int, worker: int) -> Trial:
            trial = steps[0].run(self.backtests[number], earlier and earlier.trials[number])
            for step in steps[1:]:
                trial = step.run(self.backtests[number], trial)
            return trial

        trials = self.threads.map(run, range(len(self.backtests)))
        return Choice([*(earlier.steps if earlier else ()), *steps], trials)

    def _propose(self) -> Iterator[tuple[float, *tuple[Step, ...]]]:
        """Yield changes to whichever recipe is the best by then: a margin, and then steps."""
        inputs, latest = self.inputs, self.backtests[-1]
        may_multiply = self.freedom.interacts and not self.context.settings.monotonic_cst
        # The training rows themselves show the form of a trend better than a few forecasts do.
        if may_multiply and latest.is_multiplicative(self.best.trials[-1]):
            step = self._change(is_multiplicative=True)
            yield -_WIDE_MARGIN, step, step._replace(reset=partial(replace, proportion=None))
        if (series := self._find_series()) is not None:
            yield _MARGIN, self._change(series=series)
        # Before the seasons, or they might win by standing in for it.
        yield -_MARGIN, self._show(inputs.instant)
        before = self.best
        yield _MARGIN, self._show(inputs.parts("day of month"))
        yield from self._propose_seasons()
        if not self.freedom.has_stages:
            return
        if self.best is not before:
            is_hidden = inputs.instant <= self.best.recipe.hidden
            yield (
                (-_MARGIN, self._show(inputs.instant))
                if is_hidden
                else (_MARGIN, self._hide(inputs.instant))
            )
        for half_life in _HALF_LIVES:
            yield _MARGIN, self._change(half_life=half_life)
            if self.best.recipe.half_life != half_life:
                break

    def _propose_seasons(self) -> Iterator[tuple[float, *tuple[Step, ...]]]:
        inputs, months = self.inputs, self.inputs.parts("month")
        if inputs.n_years >= _YEARS_FOR_MONTHS:
            yield _WIDE_MARGIN, self._hide(months)
        elif inputs.n_years >= 1:
            step = self._change(hidden=(self.best.recipe.hidden | inputs.instant) - months)
            yield -_WIDE_MARGIN, step._replace(reset=Trend.straightened), step
        if inputs.n_years >= 1:
            yield _MARGIN, self._show(inputs.parts("day of year"))

    def _hide(self, inputs: Inputs) -> Step:
        return self._change(hidden=self.best.recipe.hidden | inputs)

    def _change(self, **changes: Any) -> Step:
        return Step(self.best.recipe._replace(**changes))

    def _show(self, inputs: Inputs) -> Step:
        return self._change(hidden=self.best.recipe.hidden - inputs)

    def _find_series(self) -> Lookup | None:
        if not (self.freedom.interacts and self.context.derives_inputs):
            return None
        return self.backtests[-1].find_series(self.best.trials[-1], self.inputs.instant)
