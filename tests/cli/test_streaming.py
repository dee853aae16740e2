"""`orchestrator chat` shows the agent's words as they are written."""

from pathlib import Path

import pytest

from tests.cli.terminal import Terminal

AGENT = '''
import os, anyio
from pydantic_ai.models.function import FunctionModel
from orchestrator import Agent, Config

async def write(messages, info):
    yield "The [b]first[/b] \\x1b[2Jpart, "
    while not os.path.exists("go"):
        await anyio.sleep(0.01)
    yield "and the rest."

class Talker(Agent):
    """Talks."""
    config = Config(model=FunctionModel(stream_function=write))
'''


@pytest.mark.parametrize("options", [[], ["--quiet"]])
def test_words_show_before_the_reply_has_ended_and_stay_text(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    Path("talker.py").write_text(AGENT)
    first = r"The [b]first[/b] \u001b[2Jpart,"
    with Terminal("chat", "talker.py:Talker", *options) as terminal:
        terminal.until("> ")
        terminal.type("Hello\n")
        terminal.until(first)
        Path("go").touch()
        assert terminal.process.stdout.readline() == f"{first} and the rest.\n"
