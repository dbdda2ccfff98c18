"""Which paths and timeouts the system can take. The config, checkpoints and the launcher all ask here."""

import os

# About 32 years. gloo counts its deadlines in 64-bit nanoseconds, so a far longer timeout expires at once.
NEVER_SECONDS = 10**9

_MAX_NAME = 255
_MAX_PATH_BYTES = 4095


def path_fault(path: str | os.PathLike[str]) -> str | None:
    """Why no file can have this path, such as "has a NUL character", or None if one can."""
    try:
        encoded = os.fsencode(path)
    except UnicodeError:
        return "has a character that file names cannot hold"
    if b"\0" in encoded:
        return "has a NUL character"
    if len(encoded) > _MAX_PATH_BYTES:
        return f"is longer than {_MAX_PATH_BYTES:,} bytes"
    if any(len(name) > _MAX_NAME for name in os.fsdecode(encoded).split(os.sep)):
        return f"has a name of more than {_MAX_NAME} characters"
    return None
