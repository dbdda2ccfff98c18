"""Background saves that are as slow as can be, without a clock."""

import threading

from truezero.checkpoint import writer


def write_only_when_awaited():
    """From now on in this process, a background save writes nothing until the training thread waits for it."""
    awaited, write_part = threading.Event(), writer._Save.write_part

    def awaiting(wait):
        def wait_for_save():
            awaited.set()
            try:
                return wait()
            finally:
                awaited.clear()

        return wait_for_save

    writer._Save.write_part = lambda *args: (awaited.wait(), write_part(*args))
    writer.wait_for_commit = awaiting(writer.wait_for_commit)
    writer.finish_background_save = awaiting(writer.finish_background_save)
