"""A real JupyterLab on the loopback address, and a notebook in it that Playwright drives."""

import importlib.util
import itertools
import json
import os
import re
import secrets
import subprocess
import sys
import urllib.request
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import nbformat

from tests import servers
from tests.browser import expect
from tests.processes import wait_until

_SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}
_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--expose-app-in-browser",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port_retries=0",
    "--ServerApp.terminals_enabled=False",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
_NOTEBOOK = "jupyterapp.shell.currentWidget"
_OPEN = """async path => {
    await jupyterapp.serviceManager.sessions.refreshRunning();
    await (await jupyterapp.commands.execute("docmanager:open", {path})).revealed;
}"""
_FINISHED = re.compile(r"\[\d+\]")
_LOWEST_CONTRAST = """root => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = layers => {
        for (const colour of ["white", ...layers]) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(
            v => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const found = [], texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode.data.trim(), element = texts.currentNode.parentElement;
        if (!text || !element.checkVisibility()) continue;
        const behind = [];
        for (let above = element; above; above = above.parentElement)
            behind.unshift(getComputedStyle(above).backgroundColor);
        const pair = [luminance(behind), luminance([...behind, getComputedStyle(element).color])];
        found.push([(Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05), text]);
    }
    return found.sort((a, b) => a[0] - b[0])[0];
}"""


class Lab:
    """The server. Its notebooks share one kernel and one tab, because each is slow to load."""

    def __init__(self, folder, browser):
        for package in ("jupyterlab", "anywidget"):
            if not importlib.util.find_spec(package):
                servers.unavailable(f"{package} is not installed: `make test` installs it")
        self._browser, self._page = browser, None
        self._folder, self.notebooks = folder, folder / "notebooks"
        self._port, self._token = servers.free_port(), secrets.token_hex()
        self.url = f"http://127.0.0.1:{self._port}"
        self._names = (f"notebook{number}" for number in itertools.count())

    def __enter__(self):
        self.notebooks.mkdir()
        for plugin, settings in _SETTINGS.items():
            file = self._folder / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings))
        folders = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        environment = servers.clean_environment() | {"JUPYTER_TOKEN": self._token}
        environment |= {name: str(self._folder / folder) for name, folder in folders.items()}
        command = [sys.executable, "-m", "jupyterlab", f"--port={self._port}", *_OPTIONS]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=self.notebooks, env=environment, stdout=log, stderr=log
            )
        try:
            wait_until(self._answers, 60)
            self._kernel = self._request("kernels", {"name": "python3"})["id"]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()  # which also ends its kernel
        with suppress(subprocess.TimeoutExpired):  # JupyterLab sometimes hangs as it shuts down
            self._process.wait(30)
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(OSError):
            return self._request("status")

    def _request(self, path, data=None):
        body = None if data is None else json.dumps(data).encode()
        headers = {"Authorization": f"token {self._token}"}
        request = urllib.request.Request(f"{self.url}/api/{path}", body, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            return json.loads(response.read() or "null")

    @asynccontextmanager
    async def open(self, cells, *, then_close_the_tab=False):
        """Open a new notebook. Each cell is its source, or a cell that was saved with outputs."""
        name = next(self._names)
        file = self.notebooks / f"{name}.ipynb"
        cells = [nbformat.v4.new_code_cell(c) if isinstance(c, str) else c for c in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), file)
        session = {"path": file.name, "name": file.name, "type": "notebook"}
        self._request("sessions", session | {"kernel": {"id": self._kernel}})
        kept, self._page = self._page, None
        page = kept or await self._browser.new_page(viewport={"width": 1200, "height": 1100})
        notebook = Notebook(page, file)
        try:
            if kept:
                await page.evaluate(_OPEN, file.name)
            else:
                page.on("dialog", lambda dialog: dialog.accept())  # a reload asks first
                await page.goto(
                    f"{self.url}/doc/workspaces/{name}/tree/{file.name}?token={self._token}"
                )
            await notebook.until_connected()
            yield notebook
            if not then_close_the_tab:
                await page.evaluate(f"{_NOTEBOOK}.dispose()")
                self._page = page
        except BaseException:
            self._request(f"kernels/{self._kernel}/interrupt", {})  # for the sake of the next test
            await notebook.screenshot(f"failed-{name}")
            raise
        finally:
            if not self._page:
                await page.close()


class Notebook:
    def __init__(self, page, file):
        self.page, self._file = page, file
        self.requests = []
        """The URL of everything that the page has fetched, or has tried to."""
        page.on("request", lambda request: self.requests.append(request.url))

    async def until_connected(self):
        kernel = f"window.jupyterapp && {_NOTEBOOK}?.sessionContext?.session?.kernel"
        await self.page.wait_for_function(f"{kernel}?.status === 'idle'", timeout=60_000)
        await expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
        await self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    async def until_kernel_is_known(self):
        """Wait until cells can be sent, though the kernel may be too busy to say what it is."""
        kernel = f"window.jupyterapp && {_NOTEBOOK}?.sessionContext?.session?.kernel"
        await self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
        await expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea")

    async def start(self, index):
        """Begin to run a cell, and return its output."""
        await self.page.evaluate(
            f"""index => {{
                {_NOTEBOOK}.content.activeCellIndex = index;
                jupyterapp.commands.execute("notebook:run-cell").catch(() => {{}});
            }}""",
            index,
        )
        return self.output(index)

    async def finish(self, index):
        await expect(self.cell(index).locator(".jp-InputPrompt")).to_have_text(_FINISHED)

    async def run(self, index):
        output = await self.start(index)
        await self.finish(index)
        return output

    async def command(self, name, index):
        """Make a cell the active one, and begin one of JupyterLab's commands."""
        await self.page.evaluate(
            f"""([name, index]) => {{
                {_NOTEBOOK}.content.activeCellIndex = index;
                jupyterapp.commands.execute(name).catch(() => {{}});
            }}""",
            [name, index],
        )

    async def restart_kernel(self):
        await self.page.evaluate(f"{_NOTEBOOK}.sessionContext.restartKernel()")

    async def detach_cells_out_of_view(self):
        await self.page.evaluate(
            f"""() => {{
                const notebook = {_NOTEBOOK}.content;
                notebook.notebookConfig = {{...notebook.notebookConfig, windowingMode: "full"}};
            }}"""
        )

    async def scroll_position(self):
        outer = self.page.locator(".jp-Notebook .jp-WindowedPanel-outer")
        return await outer.evaluate("outer => outer.scrollTop")

    async def press_stop(self):
        await self.page.locator('[data-command="notebook:interrupt-kernel"]').first.click()

    async def save(self):
        """Save the notebook, and return the cells of its file."""
        await self.page.evaluate(f"{_NOTEBOOK}.context.save()")
        return nbformat.read(self._file, as_version=4).cells

    async def reload(self):
        await self.page.reload()
        await expect(self.cell(0)).to_be_visible()

    async def set_theme(self, theme):
        name = f"JupyterLab {theme}"
        change = "theme => { jupyterapp.commands.execute('apputils:change-theme', {theme}) }"
        await self.page.evaluate(change, name)
        await expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        await expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    async def screenshot(self, name):
        """Save a picture of the page, if SCREENSHOTS names a folder for it."""
        if folder := os.environ.get("SCREENSHOTS"):
            await self.page.screenshot(path=Path(folder) / f"{name}.png")


async def lowest_contrast(locator):
    """Return the lowest contrast of any visible text in an element, and that text."""
    return await locator.evaluate(_LOWEST_CONTRAST)
