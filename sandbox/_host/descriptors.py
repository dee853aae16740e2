"""Makes room for the sandboxes' descriptors. Each holds one, and the usual soft limit is 1,024."""

import sys
from contextlib import suppress

# Windows lacks this module. It is not imported on first use, because an import needs a descriptor.
if sys.platform != "win32":
    import resource

_LEFT_FOR_OTHERS = 256


def raise_descriptor_limit(descriptor: int | None = None) -> bool:
    """Raise the soft limit on open descriptors, unless `descriptor` is far below it.

    Return whether it was raised.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard and soft > 0 and (descriptor is None or soft < descriptor + _LEFT_FOR_OTHERS):
        wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return True
    return False
