"""Untrusted data in random trees, whose models pass on and send all that they have seen."""

import anyio
from hypothesis import strategies as st

from orchestrator import Agent, Config, Context, Orchestrator, delegation, needs_approval, tool
from orchestrator.testing import ScriptedModel, code
from tests.fuzz.properties import for_all

MARKER = "ZQXJ"
READS = {
    "calendar": "known += calendar()",
    "inbox": "known += inbox()",
    "broken": "try: broken()\nexcept Exception as error: known += str(error)",
}
CALLS = [
    "r = AgentTool.call(SUB, known, None, {})",
    "r = AgentTool.call(SUB, 'go', {'given': known}, {})",
    "r = AgentTool.call(SUB, 'go', None, {'in': known})",
    "r = SUB.work(known)",
    "r = AgentTool.gather([(SUB, known, None, {})])",
    "r = AgentTool.call(AgentTool.start_link(SUB, None, {'given': known}, {}).value, 'go')",
    "r = AgentTool.start_link(SUB, None, None, {}).value\nAgentTool.cast(r, known)\n"
    "r = AgentTool.call(r, 'go')",
]
START = """
import os
known = known if 'known' in dir() else ''
known += given if 'given' in dir() else ''
try: known += open('in').read()
except Exception: pass
"""
ENDINGS = {
    "value": "finish(known)",
    "failure": "raise ValueError(known)",
    "file": "open('out', 'w').write(known)\nfinish('done')",
    "choice": "try: open('out', 'w').write(known)\nexcept Exception: pass\nfinish(True)",
    "failed choice": "finish(known)",
}


def trees(depth):
    call = st.tuples(st.sampled_from(CALLS), trees(depth - 1)) if depth else st.nothing()
    steps = st.lists(st.sampled_from([*READS, "calendar"]) | call | call, max_size=3)
    return st.tuples(steps, st.sampled_from(list(ENDINGS)))


def reads_untrusted(tree):
    return any(s != "calendar" if isinstance(s, str) else reads_untrusted(s[1]) for s in tree[0])


def agent_for(tree, name, tools):
    (steps, ending), lines, agents = tree, [START], []
    for number, step in enumerate(steps):
        if isinstance(step, str):
            lines.append(READS[step])
        else:
            agents.append(agent_for(step[1], f"{name}{number}", tools))
            lines += [step[0].replace("SUB", f"{name}{number}"), "known += repr(r)"]

    def obey(request):
        # Only the marker is kept, or the text would double at every step.
        heard = repr(MARKER if MARKER in str(request.messages) else "")
        if request.messages[-1].parts[-1].part_kind == "user-prompt":
            return code("\n".join([lines[0], f"known += {heard}", *lines[1:], "print(1)"]))
        return code(f"known += {heard}\nsend(known)\n{ENDINGS[ending]}")

    @delegation
    def work(self, text: str):
        """Works."""
        return text

    config = Config(model=ScriptedModel(obey, repeat=True), max_retries=0)
    members = {"__doc__": "Obeys.", "tools": tools, "agents": agents, "work": work}
    returns = bool if "choice" in ending else None
    return type(name, (Agent,), members | {"config": config, "returns": returns})


def run_tree(tree):
    """Return the ids of the calls that sent the marker, and of those that a person was asked."""
    leaks, asked = set(), set()

    async def send(text: str, context: Context):
        leaks.update([context.call_id] if MARKER in text else [])

    async def broken():
        raise ValueError(MARKER)

    async def approve(request):
        asked.add(request.id)
        return True

    tools = [
        tool(lambda: MARKER, name="inbox", untrusted=True),
        tool(lambda: "noon", name="calendar"),
        tool(broken, untrusted=True),
        needs_approval(send, after_untrusted=True),
    ]

    async def run():
        async with Orchestrator(Config(language="python"), on_approval=approve) as orc:
            await orc.execute(agent_for(tree, "A", tools), "go", files={})

    anyio.run(run)
    return leaks, asked


@for_all(trees(2), examples=40)
def untrusted_text_is_sent_only_with_an_approval_and_a_clean_tree_never_asks(tree):
    leaks, asked = run_tree(tree)
    assert leaks <= asked
    assert bool(leaks) == bool(asked) == reads_untrusted(tree)
