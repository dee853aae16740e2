"""Tells a passing lack of descriptors, processes or memory from a fault that will stay."""

import errno

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS, errno.ENOSPC)


def is_shortage(error: BaseException | None) -> bool:
    """Say whether an error, or any of the errors that caused it, reports such a lack."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES):
        return True
    return is_shortage(error.__cause__)
