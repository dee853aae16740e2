"""The agents that the tests' workers serve.

They report to a test by writing to the folder that their context names. See `Notes` in fleet.py.
"""

import json
import os
from pathlib import Path

import anyio
from pydantic import BaseModel, Field

from orchestrator import (
    Agent,
    Budget,
    Config,
    Context,
    HumanTool,
    delegate_to,
    delegation,
    idempotent,
    needs_approval,
)
from orchestrator.testing import ScriptedModel, code
from tests.agents import Shout  # noqa: F401  (a worker must not serve what is only imported)
from tests.images import png


def note(text: str, context: Context):
    with Path(context["folder"], "notes").open("a") as notes:
        notes.write(f"{os.getpid()} {text}\n")
    return f"noted {text}"


async def wait_for(name: str, context: Context):
    note(f"waiting for {name}", context)
    try:
        while not Path(context["folder"], name).exists():
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        note(f"gave up on {name}", context)
        raise


@idempotent
async def wait_again(name: str, context: Context):
    await wait_for(name, context)
    return name


@needs_approval
def wire(to: str, context: Context):
    note(f"wired {to}", context)
    return f"sent to {to}"


@idempotent
async def add(n: int, context: Context):
    """Note the call's id, and stall for good if the test has asked for that at this number."""
    note(f"add {n} {context.call_id}", context)
    if (stall := Path(context["folder"], f"stall at {n}")).exists():
        stall.unlink()
        await anyio.sleep_forever()
    return n


def pid():
    return os.getpid()


def whoami(context: Context):
    return {key: value for key, value in context.items() if key != "folder"}


def obey(request):
    """Run the task as a snippet, and answer with whatever comes of it."""
    if request.messages[-1].parts[-1].part_kind == "user-prompt":
        return code(request.task)
    return request.last


class Invoice(BaseModel):
    total: int = Field(alias="grandTotal")


class Here(Agent):
    """Returns the id of the process that it runs in."""

    async def handle(self, task):
        return os.getpid()


class Mirror(Agent):
    """Gives its task back."""

    async def handle(self, task):
        return task


class Tabulator(Agent):
    """Returns its task as a DataFrame."""

    async def handle(self, task):
        import pandas

        return pandas.DataFrame(task)


class Slow(Agent):
    """Waits in host code, with no model, for the file that its task names."""

    async def handle(self, task, context: Context):
        await wait_for(task, context)


class Payer(Agent):
    """Reports usage from a thread, and then waits for the file that its task names."""

    async def handle(self, task, context: Context):
        await anyio.to_thread.run_sync(lambda: context.add_usage(input_tokens=1000))
        await wait_for(task, context)


class Odd(Agent):
    """Raises an exception, or returns an object that cannot be sent to its caller."""

    async def handle(self, task):
        return object() if task == "object" else 1 / 0


class Greeter(Agent):
    """Needs a constructor argument, so a worker can only serve an instance of it."""

    def __init__(self, greeting):
        self.greeting = greeting

    async def handle(self, task):
        return f"{self.greeting}, {task}"


greeter = Greeter("Hello")


class Accountant(Agent):
    """Adds up amounts, through a contract that returns an invoice."""

    @delegation(returns=Invoice, on_invalid="raise")
    def bill(self, amounts: list[int], tip: int = 0):
        """Make an invoice."""
        return sum(amounts) + tip if amounts else "nothing"

    async def handle(self, task):
        return {"grandTotal": task}


class Spender(Agent):
    """Costs 100 tokens a request, and never answers."""

    config = Config(model=ScriptedModel(code("1"), repeat=True, tokens=(90, 10)), max_iterations=5)


async def ponder(request):
    await anyio.sleep(0.3)
    return "Done."


class Ponderer(Agent):
    """Has a model that takes a while to answer."""

    config = Config(model=ScriptedModel(ponder, name="slow"))


class Viewer(Agent):
    """Returns the text, the image's bytes and the link's URL from its task."""

    async def handle(self, task):
        text, image, link = task
        return [text, image.data, link.url]


class Modelless(Agent):
    """Has no model of its own."""


class Puppet(Agent):
    """Runs its task as a snippet, so a test decides what it does."""

    tools = [note, wait_for, wait_again, wire, add, pid, whoami, png, HumanTool()]
    config = Config(
        model=ScriptedModel(obey, repeat=True, tokens=(9, 1)), binding_scope="conversation"
    )


class Treasurer(Agent):
    """Pays through a contract that needs approval, and whose snippet needs another."""

    tools = [wire]
    config = Config(model=ScriptedModel(obey, repeat=True, tokens=(9, 1)))

    @needs_approval
    @delegation(budget=Budget(max_calls=1))
    def pay(self, to: str, context: Context):
        """Pay someone."""
        note("wrote the task", context)
        return f"finish(wire('{to}'))"


class Hesitant(Agent):
    """Is a puppet whose turn stalls or fails as it starts or resumes, if the test asks for that."""

    tools = [wire, needs_approval(wait_for)]
    config = Config(model=ScriptedModel(obey, repeat=True))

    async def instructions(self, context: Context):
        if Path(context["folder"], "fail").exists():
            raise ConnectionError("not now")
        if Path(context["folder"], "stall").exists():
            await wait_for("nothing", context)


def next_step(request):
    steps = json.loads(request.messages[0].parts[0].content)
    return code(steps[len(request.messages) // 2])


class Stepper(Agent):
    """Runs each snippet of its task in turn."""

    tools = [note, wait_for, pid]
    agents = [Here]
    config = Config(model=ScriptedModel(next_step, repeat=True, tokens=(9, 1)))


Puppet.agents = [
    delegate_to(Puppet, alias="Local"),
    delegate_to(Puppet, alias="East", queue="east"),
    delegate_to(Puppet, alias="West", queue="west"),
    delegate_to(Puppet, alias="Pool", queue="pool"),
    delegate_to(Treasurer, queue="west"),
    delegate_to(Hesitant, queue="west"),
    delegate_to(Spender, queue="west"),
    delegate_to(Payer, queue="west"),
    delegate_to(Here, queue="west"),
    delegate_to(Here, alias="Rationed", queue="west", budget=Budget(max_calls=3)),
]
