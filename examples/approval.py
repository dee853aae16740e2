"""A payment pauses for approval in one process, and goes on in another.

With no arguments, this runs both steps, each as a process of its own. The replies are scripted.
To be the person in between, run them yourself:

    python examples/approval.py request sqlite:///payments.db
    python examples/approval.py approve sqlite:///payments.db CONVERSATION
"""

import asyncio
import os
import subprocess
import sys
import tempfile

from orchestrator import Agent, Config, Orchestrator, needs_approval
from orchestrator.testing import ScriptedModel, code


def find_invoice(number: int) -> dict[str, str | int]:
    """Look an invoice up."""
    print(f"[process {os.getpid()}] looked up invoice {number}")
    return {"payee": "Acme Bolts", "amount": 1200}


def wire(to: str, amount: int) -> str:
    """Send money."""
    print(f"[process {os.getpid()}] wired {amount} to {to}")
    return f"Paid {amount} to {to}."


PAY = """
local invoice = find_invoice(42)
finish(wire(invoice.payee, invoice.amount))
"""


class Clerk(Agent):
    """You pay invoices."""

    tools = [find_invoice, needs_approval(wire)]
    config = Config(model=ScriptedModel(code(PAY)))


class Lead(Agent):
    """You hand payments to the clerk."""

    agents = [Clerk]
    config = Config(model=ScriptedModel(code("finish(AgentTool.call(Clerk, 'Pay 42.').value)")))


async def request(store: str) -> None:
    async with Orchestrator(store=store) as orc:
        outcome = await orc.execute(Lead, "Pay invoice 42.")
    [pending] = outcome.pending
    print(f"{pending.agent} wants to call {pending.tool} with {pending.arguments}")
    print(f"Paused as {outcome.conversation}")


async def approve(store: str, conversation: str) -> None:
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(Lead, conversation)
        outcome = await chat.approve(chat.pending[0].id)
    print(outcome.unwrap())
    print(f"Model requests: {chat.usage.requests} in all, {outcome.usage.requests} in this process")


def in_a_new_process(*arguments: str) -> str:
    output = subprocess.check_output([sys.executable, __file__, *arguments], text=True)
    print(output, end="")
    return output


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["request", store]:
            asyncio.run(request(store))
        case ["approve", store, conversation]:
            asyncio.run(approve(store, conversation))
        case []:
            with tempfile.TemporaryDirectory() as folder:
                store = f"sqlite:///{folder}/payments.db"
                conversation = in_a_new_process("request", store).split()[-1]
                in_a_new_process("approve", store, conversation)
        case _:
            sys.exit(__doc__)
