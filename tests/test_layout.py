import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from pydantic_ai import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from orchestrator import Agent, Config, Orchestrator
from orchestrator.events import AgentStarted
from tests.agents import agent

TESTS = Path(__file__).parent
PACKAGES = [TESTS.parent / "orchestrator", TESTS.parent / "sandbox"]


def test_no_test_folder_shadows_the_package_that_it_is_named_after():
    """A script in tests/, or a `python -m` run from there, has tests/ first on its path.

    Python prefers a real package to a folder without `__init__.py`, wherever each is on the path.
    """
    program = """
from importlib.util import find_spec
for name in ("mcp", "sandbox"):
    print(find_spec(name).origin)
"""
    command = [sys.executable, "-c", program]
    origins = [*map(Path, subprocess.check_output(command, cwd=TESTS, text=True).splitlines())]
    assert [origin.name for origin in origins] == ["__init__.py"] * 2
    assert not any(origin.is_relative_to(TESTS) for origin in origins)


def test_each_folder_of_the_source_is_small_and_says_what_belongs_there():
    for init in (each for package in PACKAGES for each in package.rglob("__init__.py")):
        sources = [file for file in init.parent.iterdir() if file.suffix in (".py", ".lua")]
        assert len(sources) <= 20, init.parent
        assert ast.get_docstring(ast.parse(init.read_text())), init


def test_a_name_stands_for_one_class():
    files = [file for package in PACKAGES for file in package.rglob("*.py")]
    names = Counter(re.findall(r"(?m)^class ([A-Z]\w*)", "".join(map(Path.read_text, files))))
    # Snippets see these under the names that the same things have outside a sandbox.
    shared = {"Future", "Outcome", "OutcomeError"}
    assert {name for name, count in names.items() if count > 1} == shared


async def test_a_delegation_to_an_agent_that_answers_at_once_runs_code_in_at_most_50_files():
    async def answer(messages, info):
        return ModelResponse([TextPart("2")])

    class Sub(Agent):
        """You answer at once."""

        config = Config(model=FunctionModel(answer))

    files = set()

    def note_file(frame, event, argument):
        if event == "call":
            files.add(frame.f_code.co_filename)

    def profile_sub(event):
        if event.node.name == "Sub" and isinstance(event, AgentStarted):
            files.clear()  # the first call also makes the prompt, which later ones share
            sys.setprofile(note_file)
        elif event.node.name == "Sub":
            sys.setprofile(None)

    script = "AgentTool.call(Sub, 'x') return AgentTool.call(Sub, 'x').value"
    async with Orchestrator(on_event=profile_sub) as orc:
        assert (await orc.eval(agent(agents=[Sub]), script)).value == "2"
    ours = [file for file in map(Path, files) if any(map(file.is_relative_to, PACKAGES))]
    assert "turn.py" in [file.name for file in ours]
    assert len(ours) <= 50, sorted(ours)
