"""A traced run that the tests of the trace and of OpenTelemetry both examine."""

from contextlib import nullcontext

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from orchestrator import Budget, Orchestrator, delegate_to
from orchestrator.testing import code
from tests.agents import Held, agent

SCRIPT = "AgentTool.parallel{{Child, 'SECRET'}, {Child, 'b'}}; AgentTool.call(Held, 'wait')"


@pytest.fixture
def traced():
    """A function that runs a small tree, and returns its outcome and its exported spans."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("the application")

    def look_up(word):
        with tracer.start_as_current_span("own query"):
            return word

    async def traced(background=False, **options):
        Child = agent("Child", code("finish(look_up('SECRET'))"), tools=[look_up], tokens=(7, 3))
        sites = [
            delegate_to(Child, budget=Budget(max_calls=1)),
            delegate_to(Held(), budget=Budget(timeout=0.01)),
        ]
        Lead = agent("Lead", code(SCRIPT), "SECRET", agents=sites, tokens=(1, 1))
        orc = Orchestrator(tracer_provider=provider, **options)
        async with nullcontext() if background else orc:
            with tracer.start_as_current_span("request"):
                outcome = await orc.execute(Lead, "SECRET")
        return outcome, exporter.get_finished_spans()

    return traced
