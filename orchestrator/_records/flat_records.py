"""A trace as rows for a table, for `Node.to_records`."""

from collections.abc import Iterator
from typing import Any

from orchestrator._display.text import has_failed
from orchestrator._records.trace import Node
from orchestrator._records.usage import NO_USAGE


def records_of(root: Node) -> list[dict[str, Any]]:
    above = list(_ancestors(root))
    agent = next((node.name for node in above if node.kind == "agent"), None)
    return list(_records(root, len(above), agent))


def _ancestors(node: Node) -> Iterator[Node]:
    while node.parent:
        node = node.parent
        yield node


def _records(node: Node, depth: int, agent: str | None) -> Iterator[dict[str, Any]]:
    agent = node.name if node.kind == "agent" else agent
    children, usage = node.children[:], node.usage
    below = sum((child.usage for child in children), NO_USAGE)
    raised = node.details.get("raised", {})
    # Rounding removes what is left over from adding the same costs in another order.
    own_cost = None if usage.cost is None else max(round(usage.cost - (below.cost or 0), 12), 0.0)
    yield {
        "id": node.id,
        "parent_id": node.parent.id if node.parent else None,
        "trace_id": node.trace_id,
        "depth": depth,
        "kind": node.kind,
        "name": node.name,
        "agent": agent,
        "status": node.status,
        "error": node.error,
        "failed": has_failed(node),
        "started": node.started,
        "ended": node.ended,
        "duration": node.duration,
        "waited": node.waited,
        "requests": usage.requests,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "tokens": usage.tokens,
        "cost": usage.cost,
        "estimated": usage.estimated,
        "own_tokens": usage.tokens - below.tokens,
        "own_cost": own_cost,
        "input": node.input,
        "result": node.result,
        "output": node.output,
        "images": len(node.images),
        "file": raised.get("file"),
        "line": raised.get("line", node.details.get("line")),
        "conversation": node.details.get("conversation"),
        "worker": node.details.get("worker"),
        "omitted": node.omitted,
        "omitted_failures": sum(failures["count"] for failures in node.omitted_failures),
    }
    for child in children:
        yield from _records(child, depth + 1, agent)
