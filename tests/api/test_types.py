import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Generic, TypeVar

import pytest
from pydantic import BaseModel

import orchestrator
from orchestrator import Agent, Cancel, Config, ConfigError, Ok, Outcome, Reason, RunOptions
from tests.servers import unavailable

PROGRAM = Path(__file__).with_name("typed_usage.py")
ROOT = PROGRAM.parents[2]
T = TypeVar("T")


def check(*command, **environment):
    command = [sys.executable, "-m", *command, PROGRAM]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    return done.stdout


def marked_lines():
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    return {number for number, line in lines if line.endswith("  # error")}


def test_mypy_knows_the_results_and_reports_exactly_the_mistakes():
    report = check("mypy", "--config-file", PROGRAM.with_name("mypy.ini"))
    reported = re.findall(r"^\S*typed_usage.py:(\d+): error", report, re.M)
    assert set(map(int, reported)) == marked_lines(), report


def test_pyright_knows_the_results_and_reports_exactly_the_mistakes():
    if not shutil.which("node"):
        unavailable("pyright needs Node.js, which is not installed")
    # The variable keeps pyright's launcher from asking the network for a newer version.
    options = ["--outputjson", "--pythonpath", sys.executable]
    report = json.loads(check("pyright", *options, PYRIGHT_PYTHON_IGNORE_WARNINGS="1"))
    problems = report["generalDiagnostics"]
    assert {each["range"]["start"]["line"] + 1 for each in problems} == marked_lines(), problems


class Quote(BaseModel):
    cents: int


class Answers:
    def handle(self, task):
        return task


class Seller(Answers, Agent[Quote]):
    """You quote."""


class Heir(Seller):
    pass


class Named(Answers, Agent["Quote"]):
    """Its type is written as text."""


class Lister(Answers, Agent[list[T]]):
    """You list things."""


class QuoteLister(Lister[Quote]):
    pass


class NamedLister(Answers, Agent[list["Quote"]]):
    """Part of its type is written as text."""


@pytest.mark.parametrize("agent", [Seller, Heir, Named, QuoteLister, NamedLister])
def test_the_type_in_brackets_is_what_the_agent_returns(agent):
    wrap = (lambda value: [value]) if "Lister" in agent.__name__ else (lambda value: value)
    assert orchestrator.run(agent, wrap({"cents": 5})).value == wrap(Quote(cents=5))
    assert orchestrator.run(agent, wrap({})).reason.error == "invalid_result"


def test_returns_overrides_the_brackets_and_an_open_type_sets_nothing():
    class Explicit(Agent[dict]):
        returns = {"type": "object"}

    class Anything(Agent[Any]):
        pass

    assert (Seller.returns, Explicit.returns) == (Quote, {"type": "object"})
    assert (Anything.returns, Lister.returns, Agent.returns) == (None, None, None)


def test_an_agent_may_be_generic_in_something_other_than_its_result():
    class First(Generic[T], Agent):
        pass

    class Last(Agent, Generic[T]):
        pass

    class OfFirst(First[int]):
        pass

    class OfLast(Last[int]):
        pass

    assert (OfFirst.returns, OfLast.returns) == (None, None)


def test_a_type_that_is_not_defined_is_a_config_error():
    class Lost(Answers, Agent["Nowhere"]):
        """Its type does not exist."""

    with pytest.raises(ConfigError, match="Nowhere"):
        orchestrator.run(Lost, 1)


def test_every_outcome_is_an_instance_of_outcome():
    values = [Ok(1), Cancel(Reason("stopped", "")), 1]
    assert [isinstance(value, Outcome) for value in values] == [True, True, False]


def test_the_typed_options_are_the_settings_and_those_of_a_run():
    of_a_run = {"context", "budget", "rate_limit", "delegations", "files", "untrusted", "labels"}
    assert RunOptions.__optional_keys__ == Config.model_fields.keys() | of_a_run
