"""Stands in for a real model. It picks its replies by keywords, and writes them word by word."""

import json
import re
from collections.abc import AsyncIterator

import anyio
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

_SECONDS_PER_WORD = 0.04
_TRACK = """
answers = AgentTool.parallel([(Tracker, order) for order in my_orders()]).unwrap()
print(" ".join(answers))
"""
_REFUND = """
orders = [order for order in my_orders() if not order["refunded"]]
if not orders:
    print("All your orders have been refunded.")
else:
    try:
        print(refund(orders[0]["id"], orders[0]["price"]), "It was for:", orders[0]["item"])
    except PermissionError:
        print("The refund was not approved.")
"""
_TERMS = " ".join(f"Clause {n}: we will do our best, and so will you." for n in range(1, 31))


def _reply_to(message: ModelMessage, info: AgentInfo) -> tuple[str, str]:
    """Choose the words of the next reply, and any snippet that follows them."""
    part = message.parts[-1]
    said = str(getattr(part, "content", ""))
    if not info.function_tools and said.startswith("{"):  # Tracker is given an order
        order = json.loads(said)
        return f"Your {order['item'].lower()} is {order['parcel']}.", ""
    if not info.function_tools:  # a very long chat is being summarised
        return "The customer has asked about orders and refunds.", ""
    if part.part_kind == "tool-return":
        return said.removeprefix("Output:\n").splitlines()[0], ""
    if "refund" in said.lower():
        return "I will ask for a refund of your oldest order.", _REFUND
    if re.search("where|order|parcel", said, re.IGNORECASE):
        return "Let me look up your parcels.", _TRACK
    if "terms" in said.lower():
        return _TERMS, ""
    return f"You wrote: {said[:200]} I can find your orders, refund one, or read you the terms.", ""


async def _write(
    messages: list[ModelMessage], info: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    words, code = _reply_to(messages[-1], info)
    for word in re.findall(r"\S+\s*", words):
        await anyio.sleep(_SECONDS_PER_WORD)
        yield word
    if code:
        yield {0: DeltaToolCall("run_code", json.dumps({"code": code.strip()}))}


def _write_at_once(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    words, code = _reply_to(messages[-1], info)
    calls = [ToolCallPart("run_code", {"code": code.strip()})] if code else []
    return ModelResponse([TextPart(words), *calls])


demo_model = FunctionModel(_write_at_once, stream_function=_write, model_name="demo")
