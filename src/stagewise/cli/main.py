"""The group of commands, and the way each one ends on a mistake."""

import sys

import click

from stagewise import __version__
from stagewise.cli.evaluate import evaluate, report
from stagewise.cli.explain import explain
from stagewise.cli.export import export
from stagewise.cli.fit import fit
from stagewise.cli.predict import predict
from stagewise.cli.warmup import warmup


@click.group(
    commands=[fit, predict, evaluate, explain, report, export, warmup],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="stagewise")
def commands() -> None:
    """Gradient-boosted trees for tables."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one line on standard error."""
    try:
        commands.main(arguments, "stagewise", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        _fail(str(error), 1)
    except click.Abort:
        _fail("interrupted.", 130)


def _fail(message: str, status: int) -> None:
    click.echo(f"Error: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
