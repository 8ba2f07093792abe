"""An estimator as the reader of `fit`'s rows: in memory, in a scan, or on a cluster."""

import copy
from contextlib import ExitStack
from dataclasses import replace

from sklearn.base import clone

from stagewise.backends.stepping import require_steppable
from stagewise.context import Target, count_targets, name_targets
from stagewise.data.scans import open_table
from stagewise.data.source import Source
from stagewise.data.weights import read_weights
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments, has_validation, require_width, to_dataset
from stagewise.estimators.fitted import FittedEstimator
from stagewise.estimators.lazy import divide, is_distributed
from stagewise.estimators.scattered import ScatteredRows
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.choosing import name_loss
from stagewise.model.fitted import FittedModel
from stagewise.params.limits import MAX_SCORES, require_within
from stagewise.params.settings import is_automatic, resolve

_FEWER_SCORES = "Fit a sample of the rows, or fewer classes or targets."


class ReadingEstimator(FittedEstimator):
    """Turns the training and validation sets into examples. `cluster` frees what they hold."""

    def _read_training(
        self, given: FitArguments, earlier: FittedModel | None, is_reread: bool, cluster: ExitStack
    ) -> tuple[Dataset, Target]:
        dataset: Dataset
        if is_distributed(given.X):
            dataset, target = self._read_scattered(given, earlier, cluster)
        else:
            source = open_table(given.X) if earlier is None else self._open_unparsed(given.X)
            source = source.read_once() if is_reread else source
            kept = read_weights(given.sample_weight, source.n_rows)
            values, classes = self._read_target(given, source.n_rows, kept[1], None)
            names = name_targets(given.y)
            target = self._choose_target(classes, count_targets(values), names, earlier)
            subject = f"{len(values):,} rows of {target.loss.n_outputs:,} outputs make {{}} scores"
            require_within(len(values) * target.loss.n_outputs, MAX_SCORES, subject, _FEWER_SCORES)
            dataset = to_dataset(source, given, target, values, kept)
            self._require_signal(dataset, "y", "groups")
        return dataset, replace(target, loss=target.loss.resolve_auto(dataset.known))

    def _read_validation(
        self,
        held: FitArguments,
        given: FitArguments,
        source: Source,
        target: Target,
        earlier: FittedModel | None,
        cluster: ExitStack,
    ) -> Dataset | None:
        names = source.names if earlier is None else earlier.schema.names
        try:
            if not has_validation(held, given):
                return None
            if is_distributed(held.X):
                rows = ScatteredRows(cluster.enter_context(divide(held)), names, clone(self))
                require_width(rows.source, source.n_columns)
                return rows.read(target)
            require_width(own := open_table(held.X, names), source.n_columns)
            dataset = self._match_dataset(own, held, target)
        except ValueError as error:
            raise ValueError(f"In the validation set (X_val, y_val): {error}") from error
        self._require_signal(dataset, "y_val", "groups_val")
        return dataset

    def _choose_method(self) -> str:
        kind = self._losses[self.loss] if isinstance(self.loss, str) else BaseLoss
        return kind.methods[0] if self.method == "auto" else self.method

    def _require_signal(self, dataset: Dataset, y: str, groups: str) -> None:
        """Refuse rows from which nothing could be learnt, given the names of their arguments."""

    def _require_one_place(self, given: FitArguments, held: FitArguments) -> None:
        """Refuse, before any row is read, what cannot be done where the rows are."""
        if is_distributed(given.X):
            self._require_scatterable(given.groups is not None)
        elif is_distributed(held.X):
            raise ValueError("X_val is on a cluster, but X is not. Call X_val.compute() first.")

    def _require_scatterable(self, has_groups: bool) -> None:
        n_classes = 2 if self._task == "classification" else 0
        loss, place = self._make_loss(self.loss, vars(self), n_classes, 0), "on a cluster"
        settings = resolve(copy.copy(self).set_params(random_state=0), self._choose_method(), 1, {})
        require_steppable(loss, name_loss(self.loss), settings, place)
        for is_asked, option, advice in (
            (self.cv is not None, "cv", "Pass X_val and y_val to choose the rounds."),
            (has_groups, "groups", "Hold out whole groups as X_val and y_val."),
            (settings.max_bins is None, "Exact splits (max_bins=None)", "Set max_bins=255."),
        ):
            if is_asked:
                raise ValueError(f"{option} cannot be used {place}. {advice}")

    def _read_scattered(
        self, given: FitArguments, earlier: FittedModel | None, cluster: ExitStack
    ) -> tuple[Dataset, Target]:
        names = None if earlier is None else earlier.schema.names
        rows = ScatteredRows(cluster.enter_context(divide(given)), names, clone(self))
        if earlier is not None:
            require_width(rows.source, earlier.schema.n_columns)
        target = self._choose_target(
            rows.find_classes(), rows.n_targets, rows.target_names, earlier
        )
        return rows.read(target), target

    def _choose_target(
        self,
        classes: Array | None,
        n_targets: int,
        names: tuple[str, ...],
        earlier: FittedModel | None,
    ) -> Target:
        options = dict(vars(self))
        if earlier is not None and earlier.n_targets == n_targets:
            options |= {
                name: own
                for name, own in earlier.settings.items()
                if is_automatic(options.get(name))
            }
        loss = self._make_loss(
            self.loss, options, 0 if classes is None else len(classes), n_targets
        )
        return Target(loss, name_loss(self.loss), classes, n_targets, names)
