"""A worker's file that records spans, with an agent that tells which label its own span has."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from orchestrator import Agent

trace.set_tracer_provider(TracerProvider())


class Reader(Agent):
    """Gives the tenant of its span."""

    async def handle(self, task):
        return trace.get_current_span().attributes.get("orchestrator.label.tenant")
