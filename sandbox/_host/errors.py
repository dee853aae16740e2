"""The exceptions that a sandbox raises."""


class SandboxError(Exception):
    """The sandbox cannot do its job: it is closed, or this machine cannot start or confine it.

    It is also raised for a blocking call where one is not allowed, such as `run_sync` on a sandbox
    that was opened with `async with`. A snippet's own failure is never raised: it is returned as
    the `error` of the `Result`.
    """


class SandboxUnavailable(SandboxError):
    """The sandbox cannot get a process at the moment, but a later try may succeed.

    The machine is short of file descriptors, processes or memory, or no process started in time.
    The snippet has not run, and the sandbox keeps its variables.
    """
