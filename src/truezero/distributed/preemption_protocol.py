"""What the ranks and their launcher both know about a notice of preemption."""

import signal

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# EX_TEMPFAIL: "try again later".
STATUS = 75
# `truezero run` names a folder here. A rank that handles the signals says so with a file named after its process id.
LISTENERS_VARIABLE = "TRUEZERO_LISTENERS"
# A file in that folder, which says that the ranks have saved.
SAVED = "saved"
