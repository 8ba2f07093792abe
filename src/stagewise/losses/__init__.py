"""The losses. Each owns its domain, link, intercept, derivatives and leaves."""

from stagewise.losses.base import BaseLoss, LeafAssignment, Objective, ScoredTargets

__all__ = ["BaseLoss", "LeafAssignment", "Objective", "ScoredTargets"]
