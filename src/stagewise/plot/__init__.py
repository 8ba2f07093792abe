"""Pictures of a fitted model. Each function takes `ax=`, and returns the Matplotlib axes."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'Pictures need Matplotlib. In the stagewise checkout, run: pip install ".[plot]"',
        name=error.name,
    ) from error
