import ast
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

from orchestrator import Config, Orchestrator

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|lua)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)


def name(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name)
async def test_the_code_runs_and_prints_what_the_page_says(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for language, code, expected in BLOCK.findall(page.read_text()):
        if language == "lua":
            async with Orchestrator() as orc:
                print((await orc.eval(module.Lead, code)).unwrap())
        else:
            compiled = compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(compiled, vars(module))):
                await result
        assert capsys.readouterr().out == expected


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "agents.md").read_text()
    assert [setting for setting in Config.model_fields if f"`{setting}`" not in page] == []
