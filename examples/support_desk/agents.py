"""The agents. Their tools take the customer from the context, which a model cannot change."""

from typing import Any

from orchestrator import Agent, Budget, Config, Context, idempotent, needs_approval


async def my_orders(context: Context) -> list[dict[str, Any]]:
    """The customer's orders. Each has an `id`, `item`, `price`, `parcel` and `refunded`."""
    return context["shop"].orders_of(context["customer"])


@needs_approval
@idempotent
async def refund(order: int, amount: int, context: Context) -> str:
    """Refund one of the customer's orders. `amount` must be its price in dollars."""
    if not context["shop"].refund(context["customer"], order, amount, key=context.call_id):
        raise ValueError("the customer has no such order at that price, or it has been refunded")
    return f"Refunded ${amount}."


class Tracker(Agent):
    """You are given one order. Say where its parcel is, in one sentence."""

    config = Config(language=None)


class Support(Agent):
    """You answer a shop's customers, briefly and in plain text. Ask Tracker about parcels."""

    tools = [my_orders, refund]
    agents = [Tracker]
    budget = Budget(max_calls=10)
    config = Config(language="python")

    def instructions(self, context: Context) -> str:
        return f"You are talking to customer number {context['customer']}."
