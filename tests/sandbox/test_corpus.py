"""Ordinary, model-written programs give the same results in a sandbox as in a plain interpreter.

The .jsonl files hold programs with the plain interpreter's recorded results. The programs in the
.txt files are run in the plain interpreter during the test.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from lupa.lua54 import LuaRuntime

from sandbox import Sandbox

CORPUS = Path(__file__).parent / "corpus"
CASES = [
    pytest.param(path.stem, case, id=f"{path.stem}-{case['id']}")
    for path in sorted(CORPUS.glob("*.jsonl"))
    for case in map(json.loads, path.read_text().splitlines())
]


@pytest.mark.parametrize(("language", "case"), CASES)
async def test_ordinary_code_runs_as_in_the_plain_interpreter(language, case):
    async with Sandbox(language) as box:
        result = await box.run(case["code"])
    assert result.error is None
    # The values are compared as JSON, so that 1 does not equal 1.0 or true.
    assert json.dumps(result.value, sort_keys=True) == json.dumps(case["value"], sort_keys=True)
    assert result.output == case.get("output", "")


def cases(language):
    text = (CORPUS / f"{language}.txt").read_text()
    return [pytest.param(case.strip(), id=str(n)) for n, case in enumerate(text.split("\n---\n"))]


@pytest.mark.parametrize("code", cases("python"))
async def test_python_prints_what_the_plain_interpreter_prints(python, code):
    plain = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], encoding="utf-8")
    result = await python.run(code)
    assert (result.error, result.output) == (None, plain)


@pytest.mark.parametrize("code", cases("lua"))
async def test_lua_returns_what_the_plain_interpreter_returns(lua, code):
    result = await lua.run(code)
    assert (result.error, result.value) == (None, LuaRuntime().execute(code))
