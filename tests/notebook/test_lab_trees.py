"""What a run's tree says in JupyterLab, after approvals and after a stop."""

import pytest

from tests.browser import expect
from tests.display.payments import paying
from tests.notebook.lab import Lab

SETUP = """%reload_ext orchestrator
import orchestrator; from tests.display.payments import *"""
FINAL_TREE = ".jp-RenderedHTML .orc"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


async def test_each_agent_and_call_is_shown_once_while_a_person_decides_and_after(lab, browser):
    async with lab.open(browser, [SETUP, f"%%agent Desk\n{paying(4)}"]) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        for n, choice in enumerate(["Approve", "Deny", "Approve", "Approve"]):
            card = output.locator(".orc-card").filter(has_text=str(1001 + n))
            await expect(card.get_by_role("button", name="Approve", exact=True)).to_be_enabled()
            await expect(output.locator(".orc-header")).to_contain_text(f"{5 - n} waiting")
            await expect(output.locator(".orc-node.agent")).to_have_count(5)
            if n == 2:
                await notebook.screenshot("deciding")
            await card.get_by_role("button", name=choice, exact=True).click()
        await notebook.finish(1)
        tree = output.locator(FINAL_TREE)
        await tree.scroll_into_view_if_needed()
        await notebook.screenshot("decided")
        await expect(tree.locator(".verdict")).to_have_text("No failures")
        await expect(tree.locator("details.agent")).to_have_count(5)
        await expect(tree.locator("details.tool > summary .state")).to_have_text(
            [f"{what} by a person" for what in ("approved", "denied", "approved", "approved")]
        )
        await expect(tree.locator("details.agent details.agent > summary")).to_contain_text(
            ["1001", "1002", "1003", "1004"]
        )
        saved = str((await notebook.save())[1].outputs)
        assert "3 approved, 1 denied" in saved and "is paused" not in saved


async def test_a_stopped_run_says_so_and_names_the_tool_that_it_left_running(lab, browser):
    script = "AgentTool.gather([(Fetcher, n) for n in (404, 503, 401, 500)])\nexport()"
    async with lab.open(
        browser, [SETUP, f"%%agent Desk --reset\n{script}", "released.set()"]
    ) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        await expect(output.locator(".orc-node.tool.running")).to_be_visible()
        await notebook.press_stop()
        tree = output.locator(FINAL_TREE)
        await expect(tree).to_be_visible()
        await notebook.screenshot("stopped")
        await notebook.finish(1)
        await notebook.run(2)
        await expect(tree.locator(".verdict")).to_have_text("Stopped, with 4 failures")
        await expect(tree.locator(".failures").first).to_contain_text("{404, 503, 401, 500}")
        await expect(tree.locator("details.tool > summary")).to_contain_text("may have had effect")
