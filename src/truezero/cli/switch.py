"""`truezero enable` and `truezero disable`."""

import sys

from truezero.compat import alias


def enable() -> None:
    """Make `import deepspeed` give truezero in this environment, for torchrun and `accelerate launch`."""
    for path in alias.enable():
        print(f"Wrote {path}")
    print(f"In {sys.prefix}, `import deepspeed` now gives truezero. `truezero disable` switches back.")


def disable() -> None:
    """Undo `truezero enable`."""
    removed = alias.disable()
    for path in removed:
        print(f"Removed {path}")
    state = "is switched off" if removed else "was not switched on"
    print(f"In {sys.prefix}, the alias {state}. `truezero run` needs no switch.")
