"""After `os.fork()`, a child has processes and connections of its own, or gets a clear error.

Each test forks in a program of its own, whose children exit as Python usually does, so that their
finalizers and exit hooks run.
"""

import subprocess
import sys
import textwrap

from tests import preloaded

HEADER = """
import asyncio, gc, os, signal, sys, threading, warnings
from orchestrator import *
from sandbox import Sandbox
from tests.agents import Echo, Memory, agent

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork in a process that has threads
sys.stdout.reconfigure(line_buffering=True)  # a child would print again what was buffered

def in_child(work):
    if (pid := os.fork()) == 0:
        signal.alarm(30)
        try:
            print(work())
        except OrchestratorError as error:
            print(f"{type(error).__name__}: {error}")
        gc.collect()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""


def in_a_new_interpreter(command):
    """Unlike a preloaded one, it leaves some imports until after the fork."""
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def lines_of(program, *arguments, run=preloaded.run):
    result = run([sys.executable, "-c", HEADER + textwrap.dedent(program), *arguments])
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_what_was_only_constructed_works_in_each_child(store):
    program = """
        box, orc = Sandbox(), Orchestrator(store=sys.argv[1])
        def use():
            echoed = asyncio.run(orc.eval(agent(), "'x'"))
            return box.run_sync("n = (n or 0) + 1; return n").value, echoed.value
        in_child(use)
        in_child(use)
        print(use())
    """
    assert lines_of(program, store, run=in_a_new_interpreter) == ["(1, 'x')"] * 3


def test_a_child_has_a_copy_of_a_sandboxs_state_and_leaves_the_guest_alone(language, pick):
    program = """
        box = Sandbox(sys.argv[1])
        box.run_sync("n = 1\\n" + sys.argv[2])
        def count():
            lost = box.run_sync("n = n + 10").lost
            return box.run_sync("f()").value, lost
        in_child(count)
        in_child(count)
        in_child(box.close)
        in_child(lambda: globals().pop("box") and None)
        result = box.run_sync("f()")
        print(result.value, result.lost)
    """
    lines = lines_of(program, language, pick("function f() return n end", "def f(): return n"))
    assert lines == ["(11, [])", "(11, [])", "None", "None", "1 []"]


def test_a_child_is_told_if_the_last_runs_variables_had_not_been_saved():
    program = """
        box = Sandbox()
        box.run_sync("n = 1")
        box.run_sync("big = ('x'):rep(1e6); n = 2")
        in_child(lambda: ("forked" in box.run_sync("n").error.message, box.run_sync("n").value))
        print(box.run_sync("#big + n").value)
    """
    assert lines_of(program) == ["(True, 1)", "1000002"]


def test_a_fork_in_the_middle_of_a_run_takes_nothing_from_that_run():
    program = """
        from concurrent.futures import ThreadPoolExecutor
        called, forked = threading.Event(), threading.Event()
        box = Sandbox(functions={"wait": lambda: called.set() or forked.wait()})
        run = ThreadPoolExecutor().submit(box.run_sync, "print(('x'):rep(7e5)); wait(); return 1")
        called.wait()
        in_child(lambda: box.run_sync("2").value)
        forked.set()
        print(run.result().value, len(run.result().output))
    """
    assert lines_of(program) == ["2", "1 700001"]


def test_a_chat_stays_with_the_parent_and_the_orchestrator_works_in_both(store):
    program = """
        orc = Orchestrator(store=sys.argv[1])
        chat = asyncio.run(orc.start(Memory))
        asyncio.run(chat.call("a"))
        in_child(lambda: asyncio.run(chat.call("b")))
        in_child(lambda: asyncio.run(orc.resume(Memory, chat.id)))
        in_child(lambda: (asyncio.run(orc.execute(Echo, "c")).value, orc.close()))
        print(asyncio.run(chat.call("d")).value)
    """
    called, resumed, *rest = lines_of(program, store)
    assert called.startswith("OrchestratorError") and "belongs to the parent" in called
    assert resumed.startswith("ConversationBusy") and "in use" in resumed
    assert rest == ["('c', None)", "['a', 'd']"]


def test_a_child_can_resume_the_chat_of_a_parent_that_has_died(store):
    program = """
        from tests.processes import wait_until
        orc = Orchestrator(store=sys.argv[1])
        id = asyncio.run(orc.start(agent())).id
        if os.fork():
            os._exit(0)
        def resumed():
            try:
                return asyncio.run(orc.resume(agent(), id))
            except StoreError:
                return None
        print(wait_until(resumed).id == id)
    """
    assert lines_of(program, store) == ["True"]


def test_what_a_child_writes_to_sqlite_outlasts_the_parents_close(tmp_path):
    program = """
        import sqlite3
        orc = Orchestrator(store=f"sqlite:///{sys.argv[1]}")
        asyncio.run(orc.execute(Echo, "parent"))
        (has_opened, opened), (has_closed, closed) = os.pipe(), os.pipe()
        if os.fork() == 0:
            asyncio.run(orc.execute(Echo, "before"))
            os.write(opened, b".")
            os.read(has_closed, 1)
            asyncio.run(orc.execute(Echo, "after"))
            os._exit(0)
        os.read(has_opened, 1)
        orc.close()
        os.write(closed, b".")
        os.wait()
        count = "SELECT count(*) FROM orchestrator_conversations"
        print(*sqlite3.connect(sys.argv[1]).execute(count))
    """
    assert lines_of(program, tmp_path / "agents.db") == ["(3,)"]


def test_a_named_model_reconnects_and_a_model_object_that_was_used_is_refused(provider):
    provider.reply, provider.keeps_connections = lambda request: "done", True
    program = """
        from pydantic_ai.models import infer_model
        name, orc = sys.argv[1], Orchestrator()
        used, unused = infer_model(name), infer_model(name)
        class Lead(Agent):
            "You answer."
        ask = lambda model: asyncio.run(orc.execute(Lead, "go", model=model)).unwrap()
        ask(name), ask(used)
        in_child(lambda: (ask(name), ask(unused)))
        in_child(lambda: ask(used))
        print((ask(name), ask(used)))
    """
    child, refused, parent = lines_of(program, provider.api.model)
    assert child == parent == "('done', 'done')"
    assert refused.startswith("ConfigError") and "before the process forked" in refused
    assert len(provider.requests) == 6


def test_a_child_starts_its_own_tool_server(tmp_path):
    (server := tmp_path / "server.py").write_text(
        "import os\nfrom mcp.server import MCPServer\nserver = MCPServer('pids')\n"
        "@server.tool()\ndef pid() -> int: return os.getpid()\nserver.run()"
    )
    program = """
        from mcp import StdioServerParameters
        from orchestrator.mcp import MCPTools
        tools = MCPTools("Server", StdioServerParameters(command=sys.executable, args=sys.argv[1:]))
        orc, Lead = Orchestrator(), agent(tools=[tools])
        pid = lambda: asyncio.run(orc.eval(Lead, "Server.pid()")).unwrap()
        print(pid())
        in_child(lambda: (pid(), orc.close())[0])
        print(pid())
        orc.close()
    """
    before, child, after = lines_of(program, server)
    assert before == after != child and child.isdigit()


def test_a_child_connects_to_temporal_although_its_parent_has(temporal, tmp_path):
    program = """
        orc = Orchestrator(temporal=sys.argv[1], store=sys.argv[2])
        async def submit():
            submission = await orc.submit(Echo, "x", queue="nobody")
            await submission.cancel()
            return (await submission.result()).reason.error
        print(asyncio.run(submit()))
        in_child(lambda: asyncio.run(submit()))
        print(asyncio.run(submit()))
    """
    assert lines_of(program, temporal, f"sqlite:///{tmp_path}/agents.db") == ["stopped"] * 3
