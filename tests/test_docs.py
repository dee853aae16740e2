import ast
import inspect
import re
import subprocess
import sys
import types
from functools import partial
from pathlib import Path

import pytest

from orchestrator import Config, Orchestrator
from tests.api import reference
from tests.provider import Call, Responses, run_code
from tests.temporal.fleet import workers_on

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/getting-started.md"
TEMPORAL = "localhost:7233"
BLOCK = re.compile(r"^```(python|lua)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)


def name(page):
    return page.name


def needs_temporal(page):
    return TEMPORAL in page.read_text()


def runs_alone(page):
    return BLOCK.search(page.read_text()) and not needs_temporal(page) and page != TUTORIAL


@pytest.mark.parametrize("page", [p for p in PAGES if runs_alone(p)], ids=name)
async def test_the_code_runs_and_prints_what_the_page_says(page, run_page):
    await run_page(page.read_text())


@pytest.mark.parametrize("page", [p for p in PAGES if needs_temporal(p)], ids=name)
async def test_the_code_runs_with_a_worker(page, run_page, temporal, tmp_path, monkeypatch):
    text = page.read_text().replace(TEMPORAL, temporal)
    (team := tmp_path / "team.py").write_text(BLOCK.search(text)[2])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "team", raising=False)
    store = f"sqlite:///{tmp_path}/agents.db"
    # Other tests fork their workers. This one starts in a new interpreter, as a user's does.
    with workers_on(temporal, store, "text", file=team, launch=subprocess.Popen):
        await run_page(text)
    del sys.modules["team"]


@pytest.mark.parametrize("provider", [Responses()], ids=["openai"], indirect=True)
async def test_the_tutorial_runs_on_a_providers_sdk(provider, run_page, tmp_path, monkeypatch):
    text = TUTORIAL.read_text()
    monkeypatch.setenv("ORCHESTRATOR_MODEL", re.search(r"ORCHESTRATOR_MODEL=(.*)", text)[1])
    (tmp_path / "shop.py").write_text(BLOCK.findall(text)[1][1])
    monkeypatch.syspath_prepend(tmp_path)
    snippet = """
        local total = 0
        for _, line in ipairs(AgentTool.call(OrderReader, "Read this."):unwrap().lines) do
          total = total + line.quantity * price_of(line.item)
        end
        finish{total = total}
    """
    order = '{"lines": [{"item": "bolt", "quantity": 36}, {"item": "nut", "quantity": 10}]}'
    replies = iter([run_code(snippet), Call("final_result", order)])
    provider.reply = lambda request: [next(replies)]
    await run_page(text)
    del sys.modules["shop"]


@pytest.fixture
def run_page(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    return partial(run_blocks, module, capsys)


async def run_blocks(module, capsys, text):
    for language, code, expected in BLOCK.findall(text):
        if language == "lua":
            async with Orchestrator() as orc:
                print((await orc.eval(module.Lead, code)).unwrap())
        else:
            compiled = compile(code, "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(compiled, vars(module))):
                await result
        assert capsys.readouterr().out == expected


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run `make reference`"


def test_the_reference_has_every_setting_and_no_private_module():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert [setting for setting in Config.model_fields if f"**{setting}**" not in page] == []
    assert re.findall(r"\b(?:orchestrator|sandbox)[./]_\w+", page) == []
