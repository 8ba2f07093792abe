"""A slow booster in plain NumPy, written from the textbook and sharing no code with the package.

It tries every split of every node, in float64, with no bins, histograms or rounding.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special


@dataclass
class Node:
    rows: np.ndarray
    depth: int
    value: float = 0.0
    split: tuple | None = None
    children: tuple = ()

    def leaves(self):
        return [leaf for child in self.children for leaf in child.leaves()] or [self]

    def predict(self, X):
        if not self.children:
            return np.full(len(X), self.value)
        _, column, threshold, missing_left = self.split
        left = np.where(np.isnan(X[:, column]), missing_left, X[:, column] < threshold)
        return np.where(left, self.children[0].predict(X), self.children[1].predict(X))


@dataclass
class Oracle:
    method: str
    loss: str
    n_estimators: int
    learning_rate: float = 0.1
    max_depth: int | None = 3
    max_leaf_nodes: int | None = None
    min_samples_leaf: int = 1
    min_samples_split: int = 2
    min_impurity_decrease: float = 0.0
    l2_regularization: float = 0.0

    def fit(self, X, targets, weights, offsets=0.0):
        """`targets` has a column an output: numbers, 0 and 1 for log loss, or ±1 for hinge."""
        self.X, self.targets, self.weights = X, targets, weights
        self.intercept = self._intercept(offsets + np.zeros_like(targets))
        scores = self.intercept + offsets + np.zeros_like(targets)
        self.trees, self.losses, self.gains = [], [], np.zeros(X.shape[1])
        for _ in range(self.n_estimators):
            gradients, hessians = self._derivatives(scores)
            for output in range(targets.shape[1]):
                tree = self._tree(gradients[:, output], hessians[:, output])
                step = self._step(scores, output, tree.predict(X)) * self.learning_rate
                scores[:, output] += step * tree.predict(X)
                self.trees.append((output, step, tree))
            self.losses.append(self._loss(scores))
        self.scores = scores
        return self

    def predict(self, X):
        scores = np.tile(self.intercept, (len(X), 1))
        for output, step, tree in self.trees:
            scores[:, output] += step * tree.predict(X)
        return scores

    def _probabilities(self, scores):
        return special.expit(scores) if scores.shape[1] == 1 else special.softmax(scores, axis=1)

    def _loss(self, scores):
        y = self.targets
        if self.loss == "squared_error":
            each = (y - scores) ** 2
        elif self.loss == "hinge":
            each = np.maximum(0, 1 - y * scores)
        elif y.shape[1] == 1:
            each = np.logaddexp(0, scores) - y * scores
        else:
            each = -y * special.log_softmax(scores, axis=1)
        return np.average(each.sum(axis=1), weights=self.weights)

    def _derivatives(self, scores):
        y, n_outputs = self.targets, self.targets.shape[1]
        if self.loss == "squared_error":
            return scores - y, np.ones_like(y)
        if self.loss == "hinge":
            return -y * (y * scores < 1), np.ones_like(y)
        p = self._probabilities(scores)
        return p - y, p * (1 - p) * (n_outputs / (n_outputs - 1) if n_outputs > 1 else 1)

    def _intercept(self, offsets):
        if self.loss != "log_loss":
            return np.average(self.targets - offsets, 0, self.weights)
        constant = np.zeros(self.targets.shape[1])
        for _ in range(300):
            gradients, hessians = self._derivatives(offsets + constant)
            constant -= 0.5 * (self.weights @ gradients) / (self.weights @ hessians)
        return constant - (constant.mean() if len(constant) > 1 else 0)

    def _step(self, scores, output, direction):
        if self.method != "line_search" or not direction.any():
            return 1.0

        def moved(step):
            return scores + step * np.outer(direction, np.arange(scores.shape[1]) == output)

        def slope(step):
            return self.weights * direction @ self._derivatives(moved(step))[0][:, output]

        if self.loss != "hinge":
            return optimize.brentq(slope, 0, 1000, xtol=1e-14)
        y, moving = self.targets[:, output], direction != 0
        kinks = ((y - scores[:, output])[moving] / direction[moving]).clip(min=0)
        steps = np.unique([0.0, *kinks])
        losses = np.array([self._loss(moved(step)) for step in steps])
        return steps[np.argmax(losses <= losses.min() + 1e-13)]

    def _tree(self, gradients, hessians):
        gradients, hessians, ones = gradients * self.weights, hessians * self.weights, self.weights
        for_splits = hessians if self.method == "newton" else ones
        for_leaves = ones if self.method == "line_search" else hessians
        root = Node(np.arange(len(gradients)), 0)
        root.split = self._best_split(root, gradients, for_splits)
        while len(root.leaves()) < (self.max_leaf_nodes or np.inf):
            ready = [leaf for leaf in root.leaves() if leaf.split]
            if not ready:
                break
            node = max(ready, key=lambda leaf: leaf.split[0])
            gain, column, threshold, missing_left = node.split
            self.gains[column] += gain
            values = self.X[node.rows, column]
            left = np.where(np.isnan(values), missing_left, values < threshold)
            node.children = tuple(Node(node.rows[side], node.depth + 1) for side in (left, ~left))
            for child in node.children:
                child.split = self._best_split(child, gradients, for_splits)
        for leaf in root.leaves():
            curvature = for_leaves[leaf.rows].sum() + self.l2_regularization
            leaf.value = -gradients[leaf.rows].sum() / curvature
        return root

    def _best_split(self, node, gradients, hessians):
        if node.depth == self.max_depth or len(node.rows) < self.min_samples_split:
            return None
        g, h, weights = gradients[node.rows], hessians[node.rows], self.weights[node.rows]
        best, floor = None, max(1e-11, self.min_impurity_decrease * self.weights.sum())

        def score(sides):
            return (sides @ g) ** 2 / (sides @ h + self.l2_regularization + 1e-300)

        for column, values in enumerate(self.X[node.rows].T):
            missing, distinct = np.isnan(values), np.unique(values[~np.isnan(values)])
            thresholds = np.concatenate([[-np.inf], (distinct[1:] + distinct[:-1]) / 2])
            for missing_left in (True, False) if missing.any() else (True,):
                left = (values < thresholds[:, None]) | (missing & missing_left)
                gains = score(left) + score(~left) - score(np.ones(len(g)))
                smaller = np.minimum(left.sum(axis=1), (~left).sum(axis=1))
                gains[smaller < self.min_samples_leaf] = -np.inf
                at = np.argmax(gains >= gains.max() - 1e-11)
                if gains[at] > (best[0] + 1e-11 if best else floor):
                    heavier = 2 * weights[left[at]].sum() >= weights.sum()
                    direction = missing_left if missing.any() else heavier
                    best = gains[at], column, thresholds[at], direction
        return best
