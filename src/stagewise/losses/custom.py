"""Losses that users write."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from stagewise.jit import Array
from stagewise.losses.base import LeafAssignment, RowLoss, ScoredTargets
from stagewise.losses.elementary import portable_log
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.links import Link, LogitLink, LogLink
from stagewise.losses.logistic import class_logs, minimise_intercept

_LINKS = {False: (Link(), LogLink()), True: (LogitLink(), Link())}
"""Those of a regressor and of a classifier. The first is the default."""
_LEAF_HALVINGS, _INTERCEPT_HALVINGS, _LARGEST_LOG = 20, 60, 19.0
_MOST_WIDENINGS = 40


class Loss(ABC):
    """The base of your own loss. Define `value` and `gradient`, and pass an instance as `loss=`.

    The methods get the targets `y` and the raw scores `raw` of some rows, as float64 arrays of
    shape `(rows,)`, and must not change them. A classifier's `y` holds positions in `classes_`,
    and with more than two classes its `raw` has a column for each. Weights are applied for you.
    Several threads may call the methods at once.

    Attributes
    ----------
    link : "identity", "log" or "logit"
        How a raw score relates to the prediction. A regressor's is "identity" unless it is "log",
        which also lets it take `exposure`. A classifier's is "logit", or its softmax for more than
        two classes, unless it is "identity", which gives no probabilities.
    """

    link: str | None = None

    @abstractmethod
    def value(self, y: Array, raw: Array) -> Array:
        """Return each row's loss."""

    @abstractmethod
    def gradient(self, y: Array, raw: Array) -> Array:
        """Return the derivative of each row's loss by each of its raw scores."""

    def hessian(self, y: Array, raw: Array) -> Array:
        """Return the second derivatives, for Newton steps.

        Without this method, each leaf is searched for the value that minimises the loss, which
        suits a loss with kinks or straight parts, but is slower.
        """
        raise NotImplementedError

    def inverse_link(self, raw: Array) -> Array:
        """Return predictions or probabilities, if `link` does not say how to find them.

        A classifier's are those of the second of two classes, or else of every class.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class AbsentLoss(Loss):
    """Stands in for the loss of a saved model, whose code a file cannot hold."""

    def __init__(self, name: str, link: str | None) -> None:
        self.name, self.link = name, link

    def value(self, y: Array, raw: Array) -> Array:
        raise self.refusal("Fitting")

    gradient = value

    def refusal(self, action: str) -> ValueError:
        """Return the error for something that needs the loss itself."""
        return ValueError(
            f"{action} needs the custom loss {self.name}, which a model file cannot hold. Pass it "
            f"in: stagewise.load(path, loss={self.name}(...))."
        )

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"


def name_custom_loss(loss: Loss) -> str:
    """Return the name of the class of `loss`, or of the one that it stands in for."""
    return loss.name if isinstance(loss, AbsentLoss) else type(loss).__name__


def _defines(loss: Loss, method: str) -> bool:
    return getattr(type(loss), method) is not getattr(Loss, method)


class Custom(RowLoss):
    """A user's loss, for `n_classes` classes, or for numbers if that is 0."""

    def __init__(self, loss: Loss, n_classes: int = 0) -> None:
        self.user_loss, self.n_classes = loss, n_classes
        self.n_outputs = n_classes if n_classes > 2 else 1
        links: tuple[Link, ...] = _LINKS[n_classes > 0]
        if isinstance(loss, AbsentLoss):  # An imported regressor may predict a share.
            links += (LogitLink(),)
        names = [link.name for link in links]
        if (link_name := loss.link or names[0]) not in names:
            raise ValueError(
                f"The link of {name_custom_loss(loss)} must be {names[0]!r} or {names[1]!r} in a "
                f"{'classifier' if n_classes else 'regressor'}, not {link_name!r}."
            )
        self.link = links[names.index(link_name)]
        self.variance_power = float(self.link.is_log_mean)  # Poisson's, as a guess.
        self.has_code = not isinstance(loss, AbsentLoss)
        self.title = name_custom_loss(loss) if self.has_code else ""
        self.has_custom_inverse = _defines(loss, "inverse_link")
        self.has_constant_hessian = self.refits_leaves = not _defines(loss, "hessian")
        self.refit_needs_rows = self.refits_leaves
        self.supports_vector_leaves = self.n_outputs > 1 and not self.refits_leaves

    @property
    def has_probabilities(self) -> bool:
        return self.n_classes > 0 and (self.link.has_probabilities or self.has_custom_inverse)

    def options(self) -> dict[str, Any]:
        return {"link": self.link.name, "own_link": self.has_custom_inverse}

    def default_params(self) -> dict[str, Any]:
        return {"l2_regularization": 0.0} if self.refits_leaves else {}

    def strata(self, targets: Array) -> Array | None:
        return targets if self.n_classes else None

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        rows = slice(start, start + len(targets))
        block = derivatives[: self.n_outputs, rows]
        block[..., 0] = self._call("gradient", targets, scores[:, rows])
        if not self.has_constant_hessian:  # Negative curvature would send a Newton step uphill.
            block[..., 1] = np.abs(self._call("hessian", targets, scores[:, rows]))
        return self._call("value", targets, scores[:, rows]).copy()

    def intercept(self, rows: PartitionedLabels) -> Array:
        start = np.zeros(self.n_outputs)
        if self.n_outputs > 1:
            if self.link.has_probabilities:
                start = (logs := class_logs(rows, self.n_classes)) - logs.mean()
            return minimise_intercept(self, rows, start)
        if not self.n_classes and not self.has_custom_inverse:
            mean = rows.mean_target()
            start += (portable_log(mean) if mean > 0 else 0.0) if self.link.is_log_mean else mean
        start -= rows.mean_offsets()

        def derivatives_at(moves: Array) -> Array:
            moved = start + moves
            return rows.means(lambda part: self._gradients(part.targets, part.scores(moved)))

        def typical_error() -> float:
            return float(rows.means(lambda part: np.abs(part.targets - part.scores(start)))[0])

        return start + self._bisect(derivatives_at, typical_error, 1, _INTERCEPT_HALVINGS)

    def fit_leaves(self, sample: ScoredTargets, output: int, leaves: LeafAssignment) -> Array:
        sampled = leaves.labels & 1 == 0
        weights = sampled * (1.0 if sample.weights is None else sample.weights)
        in_bag, nodes = sample._replace(weights=weights), (leaves.labels >> 1).astype(np.intp)
        moves = self._search(in_bag, output, nodes, len(leaves.newton_steps), _LEAF_HALVINGS)
        return moves * leaves.shrinkage

    def best_step(self, sample: ScoredTargets, output: int, direction: Array) -> float:
        if not (size := float(np.abs(direction).max(initial=0))):
            return 0.0
        nodes = np.zeros(len(direction), np.intp)
        move = self._search(sample, output, nodes, 1, _INTERCEPT_HALVINGS, direction / size)
        return max(0.0, float(move[0]) / size)

    def predict(self, scores: Array) -> Array:
        if self.has_custom_inverse:
            return np.atleast_2d(self._call("inverse_link", None, scores))
        return super().predict(scores)

    def probabilities(self, scores: Array) -> Array:
        if not self.has_custom_inverse:
            return super().probabilities(scores)
        found = self._call("inverse_link", None, scores)
        return found.T if self.n_outputs > 1 else np.column_stack([1 - found, found])

    def _search(
        self,
        sample: ScoredTargets,
        output: int,
        nodes: Array,
        n_nodes: int,
        halvings: int,
        speeds: Array | float = 1.0,
    ) -> Array:
        """Find for all nodes at once the shortest move after which their loss stops falling."""
        targets, scores = sample.targets.astype(np.float64), sample.scores.copy()
        weights = speeds * (1.0 if sample.weights is None else sample.weights)

        def derivatives_at(moves: Array) -> Array:
            scores[output] = sample.scores[output] + moves[nodes] * speeds
            return np.bincount(nodes, self._gradients(targets, scores)[output] * weights, n_nodes)

        def typical_error() -> float:
            errors = np.abs(targets - sample.scores[0])
            return float(np.median(errors) or errors.mean())

        return self._bisect(derivatives_at, typical_error, n_nodes, halvings)

    def _bisect(
        self,
        derivatives_at: Callable[[Array], Array],
        typical_error: Callable[[], float],
        n_nodes: int,
        halvings: int,
    ) -> Array:
        """Bracket the root of each node's derivative, and halve the bracket `halvings` times."""
        moves = np.zeros(n_nodes)
        signs, is_log = -np.sign(derivatives_at(moves)), self.n_classes or self.link.is_log_mean
        scale = 1.0 if is_log or self.has_custom_inverse else typical_error()
        # Rows that are all of one class, or all zero, lower such a loss forever.
        strides = signs * (_LARGEST_LOG if is_log else scale)
        for _ in range(0 if is_log else _MOST_WIDENINGS):
            if not (is_short := derivatives_at(strides) * signs < 0).any():
                break
            strides[is_short] *= 4
        for _ in range(halvings):
            strides /= 2
            moves += strides * (derivatives_at(moves + strides) * signs < 0)
        return moves + strides

    def _gradients(self, targets: Array, scores: Array) -> Array:
        return np.atleast_2d(self._call("gradient", np.asarray(targets, np.float64), scores))

    def _call(self, method: str, targets: Array | None, scores: Array) -> Array:
        """Return a method's checked result, with any outputs on its first axis."""
        raw = scores.T if self.n_outputs > 1 else scores[0]
        raw.flags.writeable = False
        given = [raw] if targets is None else [targets, raw]
        found = np.asarray(getattr(self.user_loss, method)(*given), np.float64)
        name = f"{name_custom_loss(self.user_loss)}.{method}"
        shape = raw.shape[:1] if method == "value" else raw.shape
        if found.shape != shape:
            raise ValueError(f"{name} must return an array of shape {shape}, not {found.shape}.")
        if wrong := found.size - np.count_nonzero(np.isfinite(found)):
            raise ValueError(
                f"{name} returned {wrong:,} values that are NaN or infinite, for raw scores from "
                f"{raw.min():.4g} to {raw.max():.4g}."
            )
        return found.T
