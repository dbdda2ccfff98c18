"""Not DeepSpeed: truezero under DeepSpeed's name, put on the path by `truezero run` or `truezero enable`."""

import sys

import truezero.compat.modules

truezero.compat.modules.populate(sys.modules[__name__], "")
