"""A real kernel in a folder of its own, which the tests of one file share."""

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.notebook.test_notebook import Kernel
from tests.processes import guests, wait_until

SETUP = """
%load_ext orchestrator
import anyio, orchestrator, threading
import pandas as pd
from orchestrator import Agent, Config, HumanTool
from orchestrator.testing import ScriptedModel, code

def agent(*replies, tools=(), **settings):
    model = ScriptedModel(*replies, repeat=True) if replies else None
    config = Config(model=model, **settings)
    return type("Helper", (Agent,), {"__doc__": "Helps.", "tools": list(tools), "config": config})
"""


class CellKernel(Kernel):
    def __init__(self, folder):
        self.folder = folder
        self.manager, self.client = start_new_kernel(cwd=str(folder))
        self.process = psutil.Process(self.manager.provisioner.pid)
        assert self.run(SETUP) is None

    def text_on(self, stream):
        texts = (each for kind, each in self.messages if kind == "stream")
        return "".join(each["text"] for each in texts if each["name"] == stream)

    @property
    def failed(self):
        return any(kind == "error" for kind, _ in self.messages)

    @property
    def value(self):
        """The forms of the cell's value, by their media types."""
        [data] = [content["data"] for kind, content in self.messages if kind == "execute_result"]
        return data

    @property
    def displayed(self):
        """What the cell has displayed, as it is after all updates."""
        shown = {}
        for number, (kind, content) in enumerate(self.messages):
            if kind in ("display_data", "update_display_data"):
                shown[content["transient"].get("display_id", number)] = content["data"]
        return list(shown.values())

    def wait_until_idle(self):
        """Wait as a person does between cells, for so long that an idle sandbox is stopped."""
        self.run("pass")
        newest = max(guests(self.process), key=lambda guest: guest.create_time())
        wait_until(lambda: newest.status() == psutil.STATUS_STOPPED)

    def wait_for(self, request, wanted):
        """Read a running cell's messages until `wanted(content)` is true of one."""
        while True:
            message = self.client.get_iopub_msg(timeout=30)
            if message["parent_header"].get("msg_id") == request:
                assert message["content"].get("execution_state") != "idle", "the cell has ended"
                if wanted(message["content"]):
                    return message["content"]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = CellKernel(tmp_path_factory.mktemp("notebook"))
    yield kernel
    kernel.close()
