"""The magics, the live tree, questions and approvals, as a person uses them in JupyterLab.

To look at what these tests see, set SCREENSHOTS to a folder.
"""

import re

import pytest

from tests.browser import expect
from tests.display.payments import paying
from tests.notebook.lab import Lab, lowest_contrast
from tests.notebook.live_agents import MARKUP

SETUP = """%reload_ext orchestrator
import orchestrator; from tests.notebook.live_agents import *"""
PAYMENTS = """%reload_ext orchestrator
import orchestrator; from tests.display.payments import *"""
SALES = """%reload_ext orchestrator
import pandas as pd
from orchestrator import Agent, Config
from orchestrator.testing import ScriptedModel, code
sales = pd.DataFrame({"shop": ["north", "south"], "total": [120.126, 80.5]})
draw = "import matplotlib.pyplot as plt\\nprint(6 * 7)\\nplt.plot([1, 2])\\nplt.show()"
class Analyst(Agent):
    "Draws."
    config = Config(model=ScriptedModel(code(draw), "North is ahead."), language="python")
"""
TALL = "\n" * 100
FINAL_TREE = ".jp-RenderedHTML .orc"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, chromium):
    with Lab(tmp_path_factory.mktemp("lab"), chromium) as lab:
        yield lab


def row(output, text):
    return output.locator(".orc-node").filter(has_text=text)


def card(output, text):
    return output.locator(".orc-card").filter(has_text=text)


def saved_types(cell):
    return {kind for output in cell.outputs for kind in output.get("data", ())}


async def assert_markup_did_nothing(notebook):
    assert await notebook.page.evaluate("window.ran") is None
    assert [url for url in notebook.requests if "fetched" in url] == []
    await expect(notebook.page.locator(".jp-OutputArea :is(img, mjx-container)")).to_have_count(0)


async def test_an_answer_reaches_only_its_own_question(lab):
    cells = [
        SETUP,
        "orchestrator.run(Impatient, 'blocked').value",
        "async with orchestrator.Orchestrator() as orc:\n"
        "    outcome = await orc.execute(Impatient, 'awaited')\n"
        "outcome.value",
        "%%lua --agent Scripted\nHumanTool.ask('Is anybody there?')",
        f"6 * 7{TALL}",
    ]
    async with lab.open(cells) as notebook:
        await notebook.run(0)
        for index, file in [(1, "blocked"), (2, "awaited")]:
            output = await notebook.start(index)
            first, second = card(output, "Delete the old"), card(output, "Email the customer?")
            await first.get_by_role("textbox").click()
            await notebook.page.keyboard.type("ye")
            (lab.notebooks / file).touch()
            await expect(first).to_contain_text("Withdrawn")
            await expect(first.locator("input, button")).to_have_count(0)
            await expect(second.get_by_role("textbox")).to_be_visible()
            # The rest of the answer reaches no box. Nor is it a command: "dd" deletes a cell.
            await expect(second).to_be_in_viewport(ratio=1)
            position = await notebook.scroll_position()
            await notebook.page.keyboard.type("s, add them all\n", delay=30)
            assert await notebook.scroll_position() == position
            await expect(second.get_by_role("textbox")).to_have_value("")
            await expect(notebook.page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(5)
            await second.get_by_role("textbox").press_sequentially(f"not {file}")
            await notebook.screenshot(f"questions-{file}")
            await notebook.page.keyboard.press("Enter")
            await expect(output.locator(".jp-OutputArea-executeResult")).to_contain_text(
                f"'not {file}'"
            )
            await expect(second).to_contain_text(f"Answered:not {file}")
            await expect(output).not_to_contain_text("(The question was withdrawn.)")

        output = await notebook.start(3)
        await expect(output.get_by_role("textbox")).to_be_visible()
        await notebook.press_stop()
        await expect(card(output, "Is anybody there?")).to_contain_text("Withdrawn")
        await notebook.finish(3)
        await expect(await notebook.run(4)).to_contain_text("42")
        saved = await notebook.save()
        assert [cell.source for cell in saved] == cells
        assert [saved_types(cell) for cell in saved[1:4]] == [{"text/html", "text/plain"}] * 3


async def test_without_widgets_an_answer_to_a_withdrawn_question_is_dropped(lab):
    without_anywidget = (
        "from unittest.mock import patch; from orchestrator._notebook.widgets import front_end\n"
        "front_end._probes.clear()\n"
        "with patch.object(front_end, 'WidgetProbe', side_effect=ImportError):\n"
        "    answer = orchestrator.run(Impatient, 'no widgets').value\n"
        "answer"
    )
    async with lab.open([SETUP, without_anywidget]) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        boxes = output.locator(".jp-Stdin-input")
        await expect(boxes).to_have_count(1)
        (lab.notebooks / "no widgets").touch()
        await expect(boxes).to_have_count(2)
        await expect(output).to_contain_text("The question was withdrawn")
        for question, answer in [("Delete", "yes, delete them"), ("Email", "do not email")]:
            box = output.locator(".jp-Stdin").filter(has_text=question).locator("input")
            await box.fill(answer)
            await box.press("Enter")
        result = output.locator(".jp-OutputArea-executeResult")
        await expect(result).to_contain_text("'do not email'")


async def test_an_approval_shows_all_its_arguments_and_can_be_given_or_denied(lab):
    memo = f"{MARKUP}\n{'Invoice 17. ' * 300}THE END"
    snippet = (
        f"wire('Acme', 250, {memo!r})\n"
        "try: wire('Ac\\u200bme', 9000)\n"
        "except PermissionError as denial: finish(str(denial))"
    )
    cells = [SETUP, f"%%agent Scripted\n{snippet}", "wired"]
    async with lab.open(cells) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        first, second = card(output, "THE END"), card(output, "9000")
        await expect(first.locator("pre")).to_have_text(['"Acme"', "250", memo])
        await expect(output.locator(".orc-header")).to_contain_text("1 waiting")
        await first.get_by_role("button", name="Approve").click()
        await expect(first).to_contain_text("Approved.")
        await expect(second).to_contain_text(r'"Ac\u200bme"')
        await second.get_by_role("textbox").fill("over the limit")
        await expect(second.get_by_role("button", name="Approve")).to_be_enabled()
        await notebook.screenshot("approval")
        await second.get_by_role("button", name="Deny").click()
        await notebook.finish(1)
        await expect(second).to_contain_text("Denied:over the limit")
        await expect(output.locator(".jp-OutputArea-executeResult")).to_contain_text(
            "over the limit"
        )
        await expect(await notebook.run(2)).to_contain_text("[('Acme', 250)]")
        await expect(output.locator(FINAL_TREE)).to_have_count(1)
        await assert_markup_did_nothing(notebook)


async def test_a_live_tree_can_be_explored_in_both_themes_and_a_narrow_window(lab):
    async with lab.open([SETUP, "out = orchestrator.run(Lead, 'q3.csv')", TALL]) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        header, tree = output.locator(".orc-header"), output.locator(".orc-live")
        await expect(header).to_contain_text(re.compile(r"20 running.*0 finished.*1 failed"))
        await expect(header).to_contain_text(re.compile(r"1,920 tokens, \$0\.\d+"))
        await expect(row(output, "agent Auditor")).to_have_count(20)
        await expect(row(output, "1 failed below")).to_have_count(1)

        await expect(output.locator(".orc-body").last).to_contain_text("Handing out 20 jobs")

        seventh = row(output, '"region": 7,')
        await seventh.click()
        await expect(output.locator(".orc-body").last).to_contain_text('"region": 7,')
        await header.get_by_role("button", name="1 failed").click()
        await expect(output.locator(".problem").first).to_contain_text("region 3 is locked")
        await expect(output.locator(".problem").first).to_be_in_viewport()
        time = await seventh.locator(".time").inner_text()
        await expect(seventh.locator(".time")).not_to_have_text(time)  # a later frame
        await expect(seventh).to_have_attribute("open", "")

        for theme in ("Dark", "Light"):
            await notebook.set_theme(theme)
            await notebook.screenshot(f"tree-{theme.lower()}")
            contrast, text = await lowest_contrast(tree)
            assert contrast >= 4.5, (theme, text)

        await notebook.page.set_viewport_size({"width": 600, "height": 900})
        await expect(seventh.locator(".track")).to_be_hidden()
        await notebook.screenshot("tree-narrow")
        assert (await seventh.locator(".brief").bounding_box())["width"] > 100
        overflow = "rows => rows.scrollWidth - rows.clientWidth"
        assert await output.locator(".orc-rows").evaluate(overflow) == 0
        await notebook.page.set_viewport_size({"width": 1200, "height": 1100})

        await seventh.locator("summary").focus()
        place = (await seventh.bounding_box())["y"]
        (lab.notebooks / "q3.csv").touch()
        await notebook.finish(1)
        await expect(output.locator(FINAL_TREE)).to_have_count(1)
        await expect(output.locator(FINAL_TREE)).to_contain_text("1,920 tokens")
        await expect(tree).to_have_count(0)
        final = output.locator(FINAL_TREE)
        await expect(final.locator("pre", has_text="region 7 is in order")).to_be_visible()
        await expect(final.locator("pre", has_text="region 8 is in order")).to_be_hidden()
        await expect(final.locator("pre", has_text="One auditor for each").last).to_be_visible()
        await notebook.screenshot("tree-final")
        focused = final.locator("summary:focus")
        await expect(focused).to_contain_text('"region": 7,')
        await expect(focused).to_be_in_viewport()
        assert abs((await focused.bounding_box())["y"] - place) < 30
        await notebook.page.keyboard.press("Enter")
        await expect(final.locator("pre", has_text="region 7 is in order")).to_be_hidden()
        assert saved_types((await notebook.save())[1]) == {"text/html", "text/plain"}


async def test_a_tree_of_thousands_of_nodes_draws_few_rows_and_keeps_its_failure(lab):
    snippet = (
        "for n in range(3000):\n"
        "    lookup(n)\n"
        "    if n == 1500: AgentTool.gather([(Auditor, {'region': 3})])\n"
        "wait_for('thousands')"
    )
    cells = [SETUP, f"await orchestrator.Orchestrator().eval(Scripted, {snippet!r});"]
    async with lab.open(cells) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        await expect(row(output, "tool wait_for")).to_have_count(1)
        await expect(row(output, "region 3 is locked")).to_have_count(1)
        await expect(row(output, "tool lookup")).to_have_count(52)
        await output.get_by_role("button", name="Show more (2,948 hidden)").click()
        await expect(row(output, "tool lookup")).to_have_count(152)
        (lab.notebooks / "thousands").touch()
        await notebook.finish(1)
        await expect(output.locator(FINAL_TREE)).to_have_count(1)


async def test_the_stop_button_leaves_one_tree_and_a_reload_shows_no_run_going_on(lab):
    cells = [SETUP, "orchestrator.run(Lead, 'never')", "out = orchestrator.run(Lead, 'reloaded')"]
    async with lab.open(cells) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        await expect(output.locator(".orc-header")).to_contain_text("20 running")
        [saved_early] = (await notebook.save())[1].outputs  # as an autosave does
        assert "running" not in saved_early.data["text/html"]
        await notebook.press_stop()
        await notebook.finish(1)
        error = output.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
        await expect(error).to_have_text("Interrupted. The run was stopped.")
        await expect(output.locator(FINAL_TREE)).to_have_count(1)
        await notebook.screenshot("stopped")

        await notebook.reload()  # which brings back the file as it was saved during the run
        await expect(output.locator(".orc")).to_contain_text("cancelled")
        await expect(output).not_to_contain_text("running", use_inner_text=True)

        await notebook.until_connected()
        output = await notebook.start(2)
        await expect(output.locator(".orc-header")).to_contain_text("20 running")
        await notebook.save()
        await notebook.reload()  # this time, the run ends after the reload
        (lab.notebooks / "reloaded").touch()
        await expect(output.locator(".orc")).to_contain_text("region 7 is in order")
        await expect(output).not_to_contain_text("running", use_inner_text=True)
        saved = await notebook.save()
        assert [saved_types(cell) for cell in saved[1:]] == [{"text/html", "text/plain"}] * 2
        assert "region 7 is in order" in saved[2].outputs[0].data["text/html"]


async def test_markup_is_only_text_while_live_and_in_a_notebook_that_is_not_trusted(lab):
    snippet = f"print({MARKUP!r})\nfinish(HumanTool.ask({MARKUP!r}))"
    cells = [SETUP, f"out = orchestrator.run(Scripted, {snippet!r})"]
    async with lab.open(cells) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        await row(output, "tool HumanTool.ask").click()
        await expect(output.locator(".orc-body")).to_have_count(3)
        await expect(output.locator(".orc-body").first).to_contain_text(MARKUP)
        await expect(card(output, "Question").locator("pre")).to_contain_text([MARKUP, MARKUP])
        await output.get_by_role("textbox").fill(MARKUP)
        for theme in ("Dark", "Light"):
            await notebook.set_theme(theme)
            contrast, text = await lowest_contrast(card(output, "Question"))
            assert contrast >= 4.5, (theme, text)
        unanswered = (await notebook.save())[1]
        await output.get_by_role("button", name="Send").click()
        await notebook.finish(1)
        await expect(output.locator(FINAL_TREE)).to_have_count(1)
        await assert_markup_did_nothing(notebook)
        answered = (await notebook.save())[1]

    unanswered.id = "unanswered"
    for cell in (unanswered, answered):
        cell.metadata.clear()
    async with lab.open([unanswered, answered]) as notebook:
        await expect(notebook.output(0)).to_contain_text(
            "saved before the run of Scripted had ended"
        )
        await expect(notebook.output(0)).to_contain_text(
            "Not answered when this notebook was saved"
        )
        output = notebook.output(1)
        await expect(card(output, "Answered").locator("pre")).to_contain_text([MARKUP] * 3)
        await expect(output).to_contain_text("960 tokens")
        await expect(output.locator("style")).to_have_count(0)  # so it really is not trusted
        await notebook.screenshot("untrusted")
        await assert_markup_did_nothing(notebook)


async def test_a_cell_that_is_run_again_or_cleared_stops_waiting_for_its_form(lab):
    cells = [
        f"{SETUP}\nwired.clear(); ran = []",
        "%%agent Scripted --reset\nfinish(wire('Acme', 250))",
        "ran.append('queued')",
        "async with orchestrator.Orchestrator() as orc:\n"
        "    ran.append((await orc.execute(Clerk, 'Pay Acme')).value)",
        "wired, ran",
    ]
    async with lab.open(cells) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        approve = output.get_by_role("button", name="Approve")
        await notebook.start(2)  # which is aborted with the cell that it waits for
        await expect(approve).to_be_enabled()
        await notebook.start(1)
        await approve.click()
        await notebook.finish(1)
        await expect(output.locator(".orc-card")).to_have_count(1)

        await notebook.start(1)
        await expect(approve).to_be_enabled()
        await notebook.command("notebook:clear-cell-output", 1)
        await expect(output).to_contain_text("form was cleared")
        await expect(output).to_contain_text("Interrupted. The sandbox's variables are back")
        await notebook.screenshot("cleared")

        output = await notebook.start(3)
        await output.get_by_role("textbox").fill("first")
        await notebook.start(3)
        await output.get_by_role("textbox").fill("second")
        await notebook.page.keyboard.press("Enter")
        await notebook.finish(3)
        await expect(await notebook.run(4)).to_contain_text("([('Acme', 250)], ['second'])")

        # A page that is reloaded cannot show the form, so running the cell again is the way on.
        output = await notebook.start(1)
        await expect(approve).to_be_enabled()
        await notebook.reload()
        await notebook.until_kernel_is_known()
        await notebook.start(1)
        await approve.click()
        await notebook.finish(1)
        await expect(await notebook.run(4)).to_contain_text("[('Acme', 250), ('Acme', 250)]")


async def test_each_agent_and_call_is_shown_once_while_a_person_decides_and_after(lab):
    async with lab.open([PAYMENTS, f"%%agent Desk\n{paying(4)}"]) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        for n, choice in enumerate(["Approve", "Deny", "Approve", "Approve"]):
            form = card(output, str(1001 + n))
            await expect(form.get_by_role("button", name="Approve", exact=True)).to_be_enabled()
            await expect(output.locator(".orc-header")).to_contain_text(f"{5 - n} waiting")
            await expect(output.locator(".orc-node.agent")).to_have_count(5)
            if n == 2:
                await notebook.screenshot("deciding")
            await form.get_by_role("button", name=choice, exact=True).click()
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


async def test_a_stopped_run_says_so_and_names_the_tool_that_it_left_running(lab):
    script = "AgentTool.gather([(Fetcher, n) for n in (404, 503, 401, 500)])\nexport()"
    async with lab.open(
        [PAYMENTS, f"%%agent Desk --reset\n{script}", "released.set()"]
    ) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        await expect(output.locator(".orc-node.tool.running")).to_be_visible()
        await notebook.press_stop()
        tree = output.locator(FINAL_TREE)
        await expect(tree).to_be_visible()
        await notebook.screenshot("stopped-tool")
        await notebook.finish(1)
        await notebook.run(2)
        await expect(tree.locator(".verdict")).to_have_text("Stopped, with 4 failures")
        await expect(tree.locator(".failures").first).to_contain_text("{404, 503, 401, 500}")
        await expect(tree.locator("details.tool > summary")).to_contain_text("may have had effect")


async def test_an_afternoons_cells(lab):
    cells = [
        SALES,
        "%%pysandbox -i sales\nsales.to_csv('report.csv')\nkept = 1",
        "%%pysandbox\nfor n in range(1, 4):\n    print(f'{n} of 3', end='\\r', flush=True)\n1;",
        "%%pysandbox\nkept = 2\nprint('spinning', flush=True)\nwhile True: pass",
        "%%pysandbox\nimport pandas as pd\npd.set_option('display.precision', kept)\nsales",
        "%%agent Analyst --import matplotlib\nWho leads?",
    ]
    async with lab.open(cells) as notebook:
        await notebook.run(0)
        report = lab.notebooks / "sandbox-files" / "report.csv"
        for _ in range(2):
            link = (await notebook.run(1)).get_by_role("link", name="Download")
            async with notebook.page.expect_download() as download:
                await link.click()
            assert (await (await download.value).path()).read_text() == report.read_text()
            report.unlink()

        await expect(await notebook.run(2)).to_have_text("3 of 3")

        output = await notebook.start(3)
        await expect(output).to_contain_text("spinning")
        await notebook.press_stop()
        await expect(output).to_contain_text("variables are back as they were before this cell")
        await expect((await notebook.run(4)).locator("td")).to_have_text(
            ["north", "120.1", "south", "80.5"]
        )

        output = await notebook.run(5)
        await expect(output.locator(".jp-RenderedHTML .orc")).to_be_visible()
        await expect(output.locator("img")).to_have_count(1)
        shown = await output.inner_text()
        assert (shown.count("North is ahead."), shown.split().count("42")) == (1, 1)
        await notebook.screenshot("afternoon")


async def test_a_notebook_that_is_not_trusted_gives_a_files_path(lab):
    cell = "%%pysandbox --reset --out made\nopen('page.html', 'w').write('<b>');"
    async with lab.open([SALES, cell]) as notebook:
        await notebook.run(0)
        await notebook.run(1)
        saved = await notebook.save()
    saved[1].metadata.pop("trusted", None)
    async with lab.open([saved[1]]) as notebook:
        await expect(notebook.output(0)).to_contain_text("Saved made/page.html (3 bytes)")
        await expect(notebook.output(0).get_by_role("link")).to_have_count(0)
        await notebook.screenshot("untrusted-link")


async def test_a_question_says_who_asks_stays_in_view_and_ends_with_its_kernel(lab):
    task = f"{MARKUP} {'Follow the rules. ' * 20}Pay invoice 17."
    snippet = (
        "jobs = [(Auditor, {'region': n, 'after': 'never'}) for n in range(4, 19)]\n"
        "HumanTool.ask('Shall I begin?')\n"
        f"AgentTool.gather([(Clerk, {task!r}), (Clerk, {task!r}), *jobs])"
    )
    cells = [SETUP + "\n" * 30, f"%%agent Office\n{snippet}", *[TALL] * 8]
    # The tab's clock is replaced below, for good.
    async with lab.open(cells, then_close_the_tab=True) as notebook:
        await notebook.run(0)
        output = await notebook.start(1)
        paused = card(output, "Shall I begin?")
        await expect(paused).to_contain_text("Question from OfficeIts task: jobs = ")
        await expect(paused.get_by_role("textbox")).to_be_in_viewport(ratio=1)
        await paused.get_by_role("textbox").press("Enter")

        form, header = card(output, "Which account?").last, output.locator(".orc-header")
        await expect(form).to_contain_text(re.compile("Question from Clerk.*Pay invoice 17"))
        await expect(header).to_contain_text("16 running2 waiting")
        await expect(row(output, "agent Clerk waiting")).to_have_count(2)
        await expect(form.get_by_role("textbox")).to_be_in_viewport(ratio=1)
        await notebook.screenshot("question")

        await notebook.detach_cells_out_of_view()
        await form.get_by_role("textbox").fill("savings")
        await notebook.page.clock.install()
        await notebook.command("notebook:move-cursor-down", 8)
        await notebook.page.mouse.move(600, 500)
        await notebook.page.mouse.wheel(0, 20_000)
        box = notebook.page.get_by_placeholder("Your answer")
        await expect(notebook.page.locator(".orc-card:visible")).to_have_count(0)
        await notebook.page.clock.run_for(5000)  # which is longer than a cleared form is given
        await notebook.command("notebook:move-cursor-up", 2)
        await notebook.page.get_by_role("button", name="Send").click()
        await expect(
            notebook.page.locator(".orc-card", has_text="Answered:savings")
        ).to_be_visible()
        await expect(notebook.page.locator(".orc-header")).to_contain_text("1 waiting1 finished")
        await expect(box).to_be_in_viewport(ratio=1)

        await notebook.restart_kernel()
        output = notebook.page.locator(".jp-OutputArea", has_text="Which account?")
        await expect(output).to_contain_text("The kernel has stopped, so this takes no reply.")
        await expect(output.locator(".orc-header")).to_contain_text("17 stopped")
        await expect(output.locator(".orc-live :is(.running, .waiting)")).to_have_count(0)
        await expect(output.locator(".orc-header")).not_to_contain_text(
            "running", use_inner_text=True
        )
        await expect(output.locator("input, button:enabled")).to_have_count(0)
        await notebook.screenshot("restarted")
        await assert_markup_did_nothing(notebook)
        saved = (await notebook.save())[1]
        assert saved_types(saved) == {"text/html", "text/plain"}
        assert "17 stopped" in saved.outputs[0].data["text/html"]
