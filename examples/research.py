"""A researcher with a summarizer and a fact checker, each under a budget.

It reads the docstrings of Python's own modules. Give a model as the argument, such as
openai:gpt-5.4, to run it live. Without one the replies are scripted, and billed at made-up rates.
"""

import importlib
import sys
from typing import Literal

from pydantic import BaseModel

import orchestrator
from orchestrator import Agent, Budget, Config, delegate_to, delegation
from orchestrator.testing import ScriptedModel, code, tool_call


def read(module: Literal["heapq", "bisect", "queue", "sched"]) -> str:
    """A module's documentation."""
    return importlib.import_module(module).__doc__


class Summary(BaseModel):
    claim: str


class Verdict(BaseModel):
    supported: bool


class Summarizer(Agent):
    """You condense documents."""

    config = Config(language=None)

    @delegation(returns=Summary)
    def summarize(self, text: str) -> str:
        """Give a document's main claim."""
        return f"State the main claim of this document:\n{text}"


class FactChecker(Agent):
    """You check claims against their sources."""

    config = Config(language="python")

    @delegation(returns=Verdict, budget=Budget(timeout=30))
    def check(self, claim: str, source: str) -> dict:
        """Say whether the source supports the claim."""
        return {"claim": claim, "source": source}


class Researcher(Agent):
    """You answer from the documentation. Have each claim checked before you use it."""

    tools = [read]
    agents = [
        delegate_to(Summarizer, only=["summarize"], budget=Budget(max_calls=3)),
        delegate_to(FactChecker, alias="Verify", budget=Budget(max_tokens=20_000)),
    ]
    budget = Budget(max_calls=8, max_duration=120)
    returns = dict[str, str]


RESEARCHER_CODE = """
local found = {}
for _, module in ipairs{"heapq", "bisect", "queue", "sched"} do
  local text = read(module)
  local summary = Summarizer.summarize{text = text}
  if not summary.ok then
    found[module] = "(" .. summary.reason.error .. ")"
  elseif Verify.check{claim = summary.value.claim, source = text}:unwrap().supported then
    found[module] = summary.value.claim
  end
end
finish(found)
"""


def scripted_reply(request):
    if request.instructions.startswith("You condense"):
        return tool_call("final_result", claim=request.task.splitlines()[1])
    if request.instructions.startswith("You check"):
        return code(f"t = {request.task}\nfinish({{'supported': t['claim'] in t['source']}})")
    return code(RESEARCHER_CODE)


def main(model=None):
    if not model:
        print("No model was given, so the replies are scripted and the prices are made up.\n")
        model = ScriptedModel(scripted_reply, tokens=(500, 50))
        orchestrator.register_rates("scripted", input=0.15, output=0.60)
    task = "What are heapq, bisect, queue and sched for?"
    outcome = orchestrator.run(Researcher, task, model=model, budget=Budget(max_cost=0.25))
    for module, claim in sorted(outcome.unwrap().items()):
        print(f"{module}: {claim}")
    print(f"\n{outcome.usage.requests} requests, ${outcome.usage.cost:.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
