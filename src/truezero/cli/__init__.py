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

        # The launcher may pass this to `truezero report --check`, as to any script.
        app([word for word in sys.argv[1:] if not word.startswith("--local_rank=")], prog_name="truezero")
    except TruezeroError as error:
        sys.exit(f"truezero: error: {error}")
