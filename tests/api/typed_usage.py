"""A user's program, which `test_types.py` has mypy and pyright read. It is never run.

A checker must report each line that is marked `# error`, and no other.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, assert_type

from pydantic import BaseModel

import orchestrator
from orchestrator import (
    Agent,
    Budget,
    Cancel,
    Chat,
    Config,
    Ok,
    Orchestrator,
    Outcome,
    RunOptions,
    Submission,
    ToolCall,
    delegate_to,
    delegation,
    needs_approval,
    tool,
)
from orchestrator.testing import ScriptedModel

T = TypeVar("T")


class Quote(BaseModel):
    cents: int


class Seller(Agent[Quote]):
    """You quote."""

    @delegation(returns=list[str])
    def catalogue(self, topic: str) -> str:
        """List what is for sale."""
        return topic


class Bare(Agent):
    """You declare no type."""

    returns = Quote
    agents = [Seller, delegate_to(Seller, alias="Other")]


class Lister(Agent[list[T]], Generic[T]):
    """You list things."""


class QuoteLister(Lister[Quote]):
    pass


async def results(orc: Orchestrator) -> None:
    outcome = await orc.execute(Seller, "x")
    if outcome.ok:
        assert_type(outcome.value.cents, int)
        print(outcome.value.dollars)  # error
    else:
        assert_type(outcome.reason.error, str)
    assert_type(outcome.unwrap(), Quote)
    assert_type((await orc.execute(Seller(), "x")).unwrap(), Quote)
    assert_type((await orc.execute(Seller.catalogue, {"topic": "x"})).unwrap(), list[str])
    assert_type((await orc.execute(QuoteLister, "x")).unwrap(), list[Quote])
    assert_type((await orc.execute(Bare, "x")).unwrap(), Any)
    assert_type(orchestrator.run(Seller, "x").unwrap(), Quote)


async def conversations(orc: Orchestrator) -> None:
    chat = await orc.start(Seller)
    assert_type(chat, Chat[Quote])
    assert_type((await chat.call("x")).unwrap(), Quote)
    assert_type((await chat.eval("1")).unwrap(), Any)
    assert_type(await orc.resume(Seller, chat.id), Chat[Quote])
    submission = await orc.submit(Seller, "x", queue="sales")
    assert_type((await submission.result()).unwrap(), Quote)
    assert_type(await orc.attach(Seller, submission.id), Submission[Quote])


async def options(orc: Orchestrator) -> None:
    shared: RunOptions = {"budget": Budget(max_calls=1), "allow_imports": ["numpy"]}
    await orc.execute(Seller, "x", **shared)
    await orc.execute(Seller, "x", sandbox_timeout=3, model=ScriptedModel(), context={"a": 1})
    await orc.execute(Seller, "x", sandbox_timeuot=3)  # error
    await orc.execute(Seller, "x", language="ruby")  # error
    await orc.eval(Seller, "1", bugdet=None)  # error
    await orc.start(Seller, max_depth="4")  # error
    await orc.resume(Seller, "id", modle="x")  # error
    await orc.submit(Seller, "x", queue="sales", contxt={})  # error
    await orc.parallel([(Seller, "x"), (Bare, "y")], rate_limt=None)  # error
    await orc.pipeline([(Seller, "x")], delegation=False)  # error
    orchestrator.run(Seller, "x", sandbox_timeuot=3)  # error
    Config(max_iteration=3)  # error


@tool(name="price", timeout=5)
def price_of(item: str) -> int:
    return len(item)


async def audit(call: ToolCall, proceed: Callable[[], Awaitable[Any]]) -> Any:
    assert_type(call.arguments, dict[str, Any])
    return await proceed()


def definitions() -> None:
    assert_type(price_of("bolt"), int)
    assert_type(tool(needs_approval(price_of), description="Prices.")("bolt"), int)
    price_of(3)  # error
    typed = Agent.define("Typed", "You quote.", returns=Quote, tools=[price_of])
    assert_type(orchestrator.run(typed, "x", around_tool_call=audit).unwrap(), Quote)
    assert_type(orchestrator.run(Seller.define("Heir", "You quote."), "x").unwrap(), Quote)
    from_row = Agent.define(
        "Row", "You quote.", returns={"type": "object"}, config={"vision": False}
    )
    assert_type(orchestrator.run(from_row, "x").unwrap(), Any)
    orchestrator.run(Agent.define("Plain", "You talk."), "x")
    orchestrator.run(Seller, "x", around_tool_call=price_of)  # error


def annotations(anything: object, chat: Chat, bare: Outcome, typed: Outcome[Quote]) -> None:
    if isinstance(anything, Outcome):
        print(anything.usage.tokens)
    if not bare.ok:
        print(bare.reason.message)
    assert_type(typed.unwrap(), Quote)
    outcome = orchestrator.run(Seller, "x")
    annotations(outcome, chat, outcome, outcome)
    match outcome:
        case Ok(value):
            assert_type(value, Quote)
        case Cancel(reason):
            assert_type(reason.message, str)
