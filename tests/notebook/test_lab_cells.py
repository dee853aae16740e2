"""The magics over a long session in JupyterLab: rerunning cells, stopping them, and their files."""

import pytest

from tests.browser import expect
from tests.notebook.lab import Lab

SETUP = """%load_ext orchestrator
import pandas as pd
from orchestrator import Agent, Config
from orchestrator.testing import ScriptedModel, code
sales = pd.DataFrame({"shop": ["north", "south"], "total": [120.126, 80.5]})
draw = "import matplotlib.pyplot as plt\\nprint(6 * 7)\\nplt.plot([1, 2])\\nplt.show()"
class Analyst(Agent):
    "Draws."
    config = Config(model=ScriptedModel(code(draw), "North is ahead."), language="python")
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


async def test_an_afternoons_cells(lab, browser):
    cells = [
        SETUP,
        "%%pysandbox -i sales\nsales.to_csv('report.csv')\nkept = 1",
        "%%pysandbox\nfor n in range(1, 4):\n    print(f'{n} of 3', end='\\r', flush=True)\n1;",
        "%%pysandbox\nkept = 2\nprint('spinning', flush=True)\nwhile True: pass",
        "%%pysandbox\nimport pandas as pd\npd.set_option('display.precision', kept)\nsales",
        "%%agent Analyst --import matplotlib\nWho leads?",
    ]
    async with lab.open(browser, cells) as notebook:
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


async def test_a_notebook_that_is_not_trusted_gives_a_files_path(lab, browser):
    cell = "%%pysandbox --reset --out made\nopen('page.html', 'w').write('<b>');"
    async with lab.open(browser, [SETUP, cell]) as notebook:
        await notebook.run(0)
        await notebook.run(1)
        saved = await notebook.save()
    saved[1].metadata.pop("trusted", None)
    async with lab.open(browser, [saved[1]]) as notebook:
        await expect(notebook.output(0)).to_contain_text("Saved made/page.html (3 bytes)")
        await expect(notebook.output(0).get_by_role("link")).to_have_count(0)
        await notebook.screenshot("untrusted-link")
