"""`stagewise explain`."""

import click


@click.command()
def explain() -> None:
    """Write each column's part in MODEL's prediction for each row of DATA."""
