"""The automatic recipe behind `n_estimators="auto"`. `docs/automatic.md` explains it."""
