"""The errors that truezero raises. Each message names the cause and the fix.

A save raises no `ValueError`, since transformers takes that to mean "gathering is off".
"""


class TruezeroError(RuntimeError):
    """Base of all errors below."""


class ConfigError(TruezeroError):
    """A setting is malformed, contradicts another, or asks for a feature that truezero lacks."""


class UsageError(TruezeroError):
    """The script did something that would not give the numbers of one process."""


class ArgumentError(UsageError, ValueError):
    """A call was given a value that it cannot use. DeepSpeed raises a `ValueError` there, which scripts may catch."""


class ScheduleError(ConfigError, ValueError):
    """The same for the arguments of a schedule."""


class RankError(TruezeroError):
    """The ranks cannot go on together: one is dead, stuck, or doing something the others are not."""


class NonFiniteError(TruezeroError):
    """Gradients stayed infinite or NaN for so many steps that the run cannot recover."""


class CheckpointError(TruezeroError):
    """A checkpoint cannot be written, or cannot be read whole and unaltered."""


class OffloadError(TruezeroError):
    """Training state cannot be written to or read from its offload folder."""


class AuditError(TruezeroError):
    """The audit found that the run does not compute what it should."""
