"""The agents that the notebooks in the tests of the live display import."""

from pathlib import Path

import anyio

from orchestrator import Agent, Config, HumanTool, needs_approval, register_rates
from orchestrator.human import ask_in_notebook
from orchestrator.testing import ScriptedModel, code

MARKUP = '<img src="/fetched" onerror="window.ran = 1"><script>window.ran = 1</script> $x^2$'
wired = []
register_rates("live-test", input=2, output=10)


async def wait_for(file: str) -> str:
    """Wait until the test makes this file."""
    while not Path(file).exists():
        await anyio.sleep(0.02)
    return file


def wire(to: str, amount: int, memo: str = "") -> str:
    wired.append((to, amount))
    return f"sent {amount} to {to}"


def lookup(number: int) -> int:
    return number


def _scripted(*replies):
    model = ScriptedModel(*replies, tokens=(900, 60), name="live-test")
    return Config(model=model, language="python", sandbox_timeout=100, max_sub_agents=20)


class Auditor(Agent):
    """Audits a region once a file exists. One region fails at once."""

    async def handle(self, task):
        if task["region"] == 3:
            raise RuntimeError("the ledger of region 3 is locked")
        await wait_for(task["after"])
        return f"region {task['region']} is in order"


class Lead(Agent):
    """Has twenty regions audited. Its task names the file that they wait for."""

    agents = [Auditor]
    config = _scripted(
        code("print('Planning 20 audits')"),
        lambda request: code(
            "# One auditor for each region.\n"
            f"jobs = [(Auditor, {{'region': n, 'after': {request.task!r}}}) for n in range(20)]\n"
            "print('Handing out', len(jobs), 'jobs')\n"
            "results = AgentTool.gather(jobs)\n"
            "finish(len(results))"
        ),
    )


class Scripted(Agent):
    """Runs its task as a snippet."""

    agents = [Auditor]
    tools = [wait_for, lookup, needs_approval(wire), HumanTool(ask_in_notebook)]
    config = _scripted(lambda request: code(request.task))


async def ask_until(file, question):
    """Ask a question, and withdraw it once the test makes a file."""
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask_in_notebook, question)
        await wait_for(file)
        tasks.cancel_scope.cancel()


class Impatient(Agent):
    """Withdraws its first question, and gives the answer to its second."""

    async def handle(self, task):
        await ask_until(task, "Delete the old backups?")
        return await ask_in_notebook("Email the customer?")


class Clerk(Agent):
    """Asks which account to use."""

    tools = [HumanTool(ask_in_notebook)]
    config = _scripted(code("finish(HumanTool.ask('Which account?'))"))


class Office(Agent):
    """Runs its task as a snippet, and pauses for its own questions."""

    agents = [Auditor, Clerk]
    tools = [HumanTool()]
    config = Scripted.config
