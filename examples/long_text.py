"""An agent divides a 15 MB text among sub-agents. No model reads more than its first line or two.

Give a model as the argument, such as openai:gpt-5.4, to run it live. Without one the replies are
scripted.
"""

import sys

import orchestrator
from orchestrator import Agent
from orchestrator.testing import ScriptedModel, code


class Counter(Agent[int]):
    """You answer a question about one part of a log, which is in the variable `part`."""


class Lead(Agent[int]):
    """You answer questions about a long log. Give each Counter a few megabytes of whole lines."""

    agents = [Counter]


LEAD_CODE = """
local tasks, from = {}, 1
while from <= #log do
  local to = log:find("\\n", from + 3000000, true) or #log
  tasks[#tasks + 1] = {Counter, "Count the lines with ERROR.", {part = log:sub(from, to)}}
  from = to + 1
end
local total = 0
for _, r in ipairs(AgentTool.gather(tasks)) do total = total + r:unwrap() end
finish(total)
"""
COUNTER_CODE = 'finish((select(2, part:gsub("ERROR", ""))))'


def scripted_reply(request):
    return code(LEAD_CODE if "about a long log" in request.instructions else COUNTER_CODE)


def main(model=None):
    if not model:
        print("No model was given, so the replies are scripted.\n")
    log = "".join(
        f"request {n:07} {'ERROR' if n % 97 == 0 else 'served'} in {n % 500:3} ms\n"
        for n in range(460_000)
    )
    outcome = orchestrator.run(
        Lead,
        "How many lines of the log have ERROR?",
        model=model or ScriptedModel(scripted_reply),
        inputs={"log": log},
    )
    counters = sum(node.name == "Counter" for node in outcome.trace.walk())
    print(f"{counters} sub-agents found {outcome.unwrap():,} errors in {len(log) / 1e6:.0f} MB.")


if __name__ == "__main__":
    main(*sys.argv[1:])
