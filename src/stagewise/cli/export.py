"""`stagewise export`."""

import click


@click.command()
def export() -> None:
    """Write MODEL as an ONNX file or an SQL query."""
