"""An agent's `setup`, `modules` and `sandbox_cpu`."""

import pytest

from orchestrator import ConfigError
from orchestrator.testing import code
from tests.agents import agent
from tests.processes import SPIN

LUA_SETUP = """
    local cache = {}
    cache.size = 1
    RATE, _hidden = 2, 3
    -- Multiplies by the rate.
    function scale(n,
                   unit)
      inner = 1
      return n * RATE
    end
    half = function(n) return n / 2 end
    --[[
    function commented() end
    ]]
"""
LUA_MODULES = {
    "tax": "local M = {}\nM.VAT = 25\n-- Adds tax.\nfunction M.on(n) return n + 1 end\nreturn M",
    "shop.fees": "-- A flat fee.\nlocal function flat(n) end\n"
    "return {flat = flat, by = function(kg) if kg then x = 1 end end, zones = {a = 1}}",
    "empty": "",
}
LUA_LISTED = """# Helpers
These are already defined:
RATE
scale(n, unit)
    Multiplies by the rate.
half(n)
You can `empty = require("empty")`.
After `fees = require("shop.fees")`:
fees.flat(n)
    A flat fee.
fees.by(kg)
fees.zones
After `tax = require("tax")`:
tax.VAT
tax.on(n)
    Adds tax.

"""
PYTHON_SETUP = '''
import math
RATE, _hidden = 2, 3
def scale(n: int, *, unit="m") -> int:
    """Multiplies by the rate."""
    inner = 1
    return n * RATE
class Box:
    width: int
    def area(self): pass
'''
PYTHON_MODULES = {"tax": "import json\nVAT = 25\ndef on(n): return n + 1"}
PYTHON_LISTED = """# Helpers
These are already defined:
import math
RATE
scale(n: int, *, unit='m') -> int
    Multiplies by the rate.
class Box
Box.width: int
Box.area(self)
After `import tax`:
tax.VAT
tax.on(n)

"""


async def test_the_model_is_told_of_the_helpers_and_has_them_after_a_kill(orc, language, pick):
    lead = agent(
        "Lead",
        code(SPIN[language]),
        code(pick("finish(require('tax').on(scale(2)))", "import tax; finish(tax.on(scale(2)))")),
        language=language,
        setup=pick(LUA_SETUP, PYTHON_SETUP),
        modules=pick(LUA_MODULES, PYTHON_MODULES),
        sandbox_cpu=0.1,
    )
    assert (await orc.execute(lead, "go")).unwrap() == 5
    first, second = lead.model.requests
    assert pick(LUA_LISTED, PYTHON_LISTED) in first.instructions
    assert "may compute for 0.1 s" in first.instructions
    assert "no other module" not in first.instructions
    assert "0.1 s of CPU time" in second.last and "scale" not in second.last


async def test_the_setup_is_there_for_snippets_that_start_with_no_variables(orc):
    steps = code("RATE = 5"), code("finish(RATE)")
    lead = agent("Lead", *steps, setup="RATE = 2", binding_scope="iteration")
    assert (await orc.execute(lead, "go")).unwrap() == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"setup": "error('no')", "language": "lua"}, "setup failed: line 1: no"),
        ({"setup": "finish(1)"}, "it called finish"),
        ({"setup": "\nx = = 1", "language": "python"}, "setup is not valid Python: line 2"),
        ({"modules": {"a-b": ""}}, "cannot be named 'a-b'"),
        ({"modules": {"a": 1}}, "modules"),
        ({"sandbox_cpu": 0}, "sandbox_cpu"),
    ],
)
async def test_a_mistake_in_them_is_a_config_error(orc, settings, message):
    with pytest.raises(ConfigError, match=message):
        await orc.execute(agent("Lead", code("1"), "done"), "go", **settings)
