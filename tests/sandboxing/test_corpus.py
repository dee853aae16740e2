"""Ordinary, model-written programs. The expected results are the plain interpreter's."""

import json
from pathlib import Path

import pytest

from sandbox import Sandbox

CASES = [
    pytest.param(path.stem, case, id=f"{path.stem}-{case['id']}")
    for path in sorted(Path(__file__).parent.glob("corpus/*.jsonl"))
    for case in map(json.loads, path.read_text().splitlines())
]


@pytest.mark.parametrize(("language", "case"), CASES)
async def test_ordinary_code_runs_as_in_the_plain_interpreter(language, case):
    async with Sandbox(language) as box:
        result = await box.run(case["code"])
    assert result.error is None
    # As JSON, so that 1 is not 1.0 or true.
    assert json.dumps(result.value, sort_keys=True) == json.dumps(case["value"], sort_keys=True)
    assert result.output == case.get("output", "")
