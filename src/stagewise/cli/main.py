"""The group of commands, and the way each one ends on a mistake."""

import functools
import gc
import importlib
import io
import sys
import warnings

import click

from stagewise import __version__

_COMMANDS = {
    "fit": ("fit", "Fit a model to a table, and report on it."),
    "predict": ("predict", "Write a model's prediction for each row."),
    "evaluate": ("evaluate", "Print how well a model predicts a table."),
    "explain": ("explain", "Write each column's part in each row's prediction."),
    "show": ("show", "Print what a model is, and any scorecard."),
    "drift": ("drift", "Print how far new rows are from the training rows."),
    "report": ("evaluate", "Write one HTML page about a model."),
    "export": ("export", "Write a model as an ONNX file or an SQL query."),
    "update": ("update", "Bring a model up to date with new rows."),
    "compact": ("compact", "Write a small, fast model that imitates a large one."),
    "warmup": ("warmup", "Compile every kernel ahead of time."),
}
"""Each command's module and summary."""


class _Commands(click.Group):
    """Lists the commands by their summaries, and imports only the one that is run."""

    def resolve_command(
        self, context: click.Context, arguments: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, listed, rest = super().resolve_command(context, arguments)
        return name, listed and load_command(name), rest


@functools.cache
def load_command(name: str) -> click.Command:
    """Import a command, and with it the libraries that take most of a short run."""
    # All that they make lives on, so looking for garbage in it, now or at exit, is wasted time.
    gc.disable()
    try:
        return getattr(importlib.import_module(f"stagewise.cli.{_COMMANDS[name][0]}"), name)
    finally:
        gc.freeze()
        gc.enable()


@click.group(
    cls=_Commands,
    commands=[click.Command(name, short_help=text) for name, (_, text) in _COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="stagewise")
def commands() -> None:
    """Gradient-boosted trees for tables."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one line on standard error."""
    _prepare_stdout()
    given = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _warn(_reword(message, given))
            commands.main(arguments, "stagewise", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (ValueError, TypeError) as error:
        _fail(_reword(error, given), 1)
    except (OSError, ModuleNotFoundError) as error:
        _fail(str(error), 1)
    except click.Abort:
        _fail("interrupted.", 130)


def _prepare_stdout() -> None:
    """Make it take any character, and either write all that it is given or raise an error."""
    if isinstance(stdout := sys.stdout, io.TextIOWrapper):
        stdout.reconfigure(errors="backslashreplace")
        if type(stdout.buffer) is io.FileIO:  # Unbuffered, it would drop the rest of a short write.
            sys.stdout = open(  # noqa: SIM115
                stdout.fileno(), "w", 1, stdout.encoding, stdout.errors, closefd=False
            )


def _reword(message: object, arguments: list[str]) -> str:
    from stagewise.cli.messages import name_flags  # It needs the estimators, and --help does not.

    return name_flags(str(message), arguments)


def _warn(message: str) -> None:
    click.echo(f"Warning: {' '.join(message.splitlines())}", err=True)


def _fail(message: str, status: int) -> None:
    click.echo(f"Error: {' '.join(message.splitlines())}", err=True)
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again at exit, and complain a second time.
        sys.stdout = io.StringIO()
    sys.exit(status)
