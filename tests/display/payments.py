"""Agents whose runs pause, are denied, fail alike and are cut off, for the tests of displays."""

import threading

from orchestrator import Agent, Config, HumanTool, needs_approval
from orchestrator.testing import ScriptedModel, code

TASK = "Check this invoice against its purchase order and the delivery note, and then pay it: {}"
entered, released = threading.Event(), threading.Event()


def pay(invoice: int, amount: int) -> str:
    return f"paid {amount} for {invoice}"


def export() -> None:
    """Run until the test lets it end."""
    entered.set()
    released.wait(60)


def _pay_unless_denied(request):
    invoice = request.task.split()[-1]
    return "Not paid." if "denied" in request.last else code(f"finish(pay({invoice}, 100))")


def _scripted(*replies, repeat=False):
    return Config(model=ScriptedModel(*replies, tokens=(900, 60), repeat=repeat), language="python")


class Clerk(Agent):
    """Pays the invoice at the end of its task."""

    tools = [needs_approval(pay)]
    config = _scripted(_pay_unless_denied, repeat=True)


class Fetcher(Agent):
    """Fails with the status that it is given."""

    async def handle(self, task):
        raise RuntimeError(f"the server said HTTP {task}")


class Desk(Agent):
    """Runs its task as a snippet."""

    agents = [Clerk, Fetcher]
    tools = [needs_approval(pay), export, HumanTool()]
    config = _scripted(lambda r: code(r.task), "Done.")


def paying(count):
    tasks = f"[(Clerk, {TASK!r}.format(1001 + n)) for n in range({count})]"
    return f"finish(len(AgentTool.gather({tasks})))"
