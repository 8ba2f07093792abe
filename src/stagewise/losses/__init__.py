"""The losses. Each owns its domain, link, intercept, derivatives and leaves."""

from stagewise.losses.base import BaseLoss, Leaves, Objective, Sample

__all__ = ["BaseLoss", "Leaves", "Objective", "Sample"]
