"""An idle conversation gives up its guest, but only if all of its state can be restored."""

import anyio

from orchestrator import Orchestrator
from tests.agents import Shout, agent
from tests.processes import SPOIL_THE_LOG, guests, no_guests, until

# Each case is a language, a first snippet, and an expression that must still be true later.
PLAIN = [
    ("lua", "a = {1}; b = a; r = AgentTool.call(Shout, 'x')", "a == b and r:unwrap() == 'X'"),
    ("python", "a = [(1,), {2}] * 9999; b = a", "a is b and a[:2] == [(1,), {2}]"),
]
MORE_THAN_DATA = [
    ("lua", "function f() return true end", "f()"),
    ("lua", "function string.yes() return true end", "('').yes()"),
    ("lua", "math.randomseed(7)", "math.random(100) == 64"),
    ("lua", "setmetatable(_G, {__index = function() return true end}); x = 1", "anything"),
    ("lua", "pairs = nil", "pairs == nil"),
    ("lua", "_G[1] = true", "_G[1]"),
    ("python", "f = lambda: True", "f()"),
    (
        "python",
        "import random; random.seed(1); del random",
        "import random; random.randrange(99) == 17",
    ),
    ("python", "big = 'x' * 11_000_000", "len(big) > 0"),
]


async def test_an_idle_conversation_keeps_its_process_only_if_nothing_could_bring_its_state_back():
    await no_guests()
    async with Orchestrator() as orc:
        chats = []
        unrepeatable = [
            (language, f"{setup}\n{SPOIL_THE_LOG[language]}", check)
            for language, setup, check in MORE_THAN_DATA
        ]
        for language, setup, check in unrepeatable + MORE_THAN_DATA + PLAIN:
            chat = await orc.start(
                agent(agents=[Shout]), language=language, binding_scope="conversation"
            )
            assert await chat.eval(setup)
            chats.append((chat, check))
            if len(chats) == len(unrepeatable):
                kept = set(guests())
        await until(lambda: set(guests()) == kept)
        assert len(kept) == len(unrepeatable)
        outcomes = await anyio.gather(*(chat.eval(check) for chat, check in chats))
        assert [outcome.value for outcome in outcomes] == [True] * len(chats)
