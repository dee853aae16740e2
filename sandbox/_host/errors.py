"""The base class of the sandbox's own exceptions."""


class SandboxError(Exception):
    """The sandbox cannot do its job: it is closed, or this machine cannot start or confine it.

    It is also raised for a blocking call where one is not allowed, such as `run_sync` on a sandbox
    that was opened with `async with`. A snippet's own failure is never raised: it is returned as
    the `error` of the `Result`.
    """
