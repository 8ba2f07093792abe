"""The three methods, which differ only in how a tree is split, valued and scaled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """One way of turning a round's derivatives into a tree."""

    least_squares_splits: bool
    """Whether splits fit the gradients by least squares, ignoring the loss's curvature."""
    line_search: bool
    """Whether leaves are mean gradients under one searched step, or each its own Newton step."""


METHODS = {
    "newton": Method(least_squares_splits=False, line_search=False),
    "friedman": Method(least_squares_splits=True, line_search=False),
    "line_search": Method(least_squares_splits=True, line_search=True),
}
