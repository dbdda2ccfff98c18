"""The commands of `truezero`. Each imports what it needs when it runs, so that `--help` loads no torch."""

import sys

import typer

from truezero.cli import check, export, plan, report
from truezero.compat import alias
from truezero.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"truezero {__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """ZeRO training for PyTorch with the numbers of one plain process."""


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(context: typer.Context) -> None:
    """Start a script on every rank, in place of deepspeed or torchrun."""
    from truezero.cli import launch

    raise typer.Exit(launch.run(context.args))


def enable() -> None:
    """Make `import deepspeed` give truezero in this environment, for torchrun and `accelerate launch`."""
    for path in alias.enable():
        print(f"Wrote {path}")
    print(f"In {sys.prefix}, `import deepspeed` now gives truezero. `truezero disable` switches back.")
    print("Python reads this when it starts. Restart a notebook that is running, or run `import truezero` in it.")


def disable() -> None:
    """Undo `truezero enable`."""
    removed = alias.disable()
    for path in removed:
        print(f"Removed {path}")
    state = "is switched off" if removed else "was not switched on"
    print(f"In {sys.prefix}, the alias {state}. `truezero run` needs no switch.")


for command in (check.check, plan.plan, export.export, enable, disable, report.report):
    app.command()(command)
