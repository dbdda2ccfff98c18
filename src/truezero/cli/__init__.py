"""The `truezero` command."""

import sys

from truezero.errors import TruezeroError

__all__ = ["main"]


def main() -> None:
    try:
        if sys.argv[1:2] == ["run"]:
            # torchrun's own parser reads these arguments, and the other commands' imports would slow the start.
            from truezero.cli.launch import run

            sys.exit(run(sys.argv[2:]))
        from truezero.cli.app import app

        app(prog_name="truezero")
    except TruezeroError as error:
        sys.exit(f"truezero: error: {error}")
