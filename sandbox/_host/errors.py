class SandboxError(Exception):
    """The sandbox cannot do its job: it is closed, or this machine cannot start or confine it.

    A snippet's own failure is never raised. It is the `error` of its result.
    """
