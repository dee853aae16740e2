"""A replay in a sandbox that is allowed other imports than the one which wrote the log."""

from sandbox import Sandbox

PROBE = """
try:
    import socket
    has_socket = True
except ImportError as error:
    has_socket = str(error)
def f(): return 1
"""


async def test_an_import_that_was_refused_is_refused_in_the_replay_and_allowed_after_it():
    async with Sandbox("python") as first:
        await first.run(PROBE)
        state = await first.dump()
    async with Sandbox("python", allow_imports=["socket"], state=state) as second:
        assert await second.check("import socket") == []
        result = await second.run("import socket\nf(), has_socket")
        assert result.lost == [] and "cannot be imported" in result.value[1]
        assert (await second.run("while True: pass", timeout=0.1)).error.kind == "timeout"
        result = await second.run("f(), socket.__name__")
        assert (result.value, result.lost) == ([1, "socket"], [])


async def test_a_log_cannot_allow_an_import_that_the_sandbox_does_not():
    async with Sandbox("python", allow_imports=["socket"]) as first:
        await first.run(PROBE)
        state = await first.dump()
    async with Sandbox("python", allow_imports=["ssl"], state=state) as second:
        result = await second.run("has_socket")
        assert (result.value, result.lost) == (True, ["socket"])
