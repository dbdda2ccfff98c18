"""Not DeepSpeed: truezero under DeepSpeed's name, put on the path by `truezero.compat.alias`."""

import importlib
import sys

__truezero__ = True  # Set first, since importing truezero checks whether the loaded `deepspeed` is this one.

importlib.import_module("truezero.compat.modules").populate(sys.modules[__name__], "")
