"""Worker processes, started as a user starts them."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.processes import until, wait_until
from tests.servers import clean_environment

TEAM = Path(__file__).with_name("team.py")
ROOT = TEAM.parents[2]


@contextmanager
def workers_on(temporal, store, *queues, file=TEAM, options=()):
    """One process for each queue named. Each has `output()`."""
    with ExitStack() as stack:
        started = []
        for queue in queues:
            log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            command = [sys.executable, "-m", "orchestrator", "worker", file, *options]
            command += ["--temporal", temporal, "--queue", queue, "--store", store]
            output = stack.enter_context(log.open("w"))
            worker = psutil.Popen(
                command, cwd=ROOT, env=clean_environment(), stdout=output, stderr=subprocess.STDOUT
            )
            stack.callback(_end, worker)
            worker.output = log.read_text
            started.append(worker)
        for worker in started:
            wait_until(lambda w=worker: " serves " in w.output() or w.poll() is not None, 60)
            assert worker.poll() is None, worker.output()
        yield started


def _end(worker):
    if worker.poll() is None:
        worker.kill()
        worker.wait()


class Notes:
    """What the team's tools have written, and the files that they wait for."""

    def __init__(self, folder):
        self._folder = folder
        self.context = {"folder": str(folder)}
        (folder / "notes").touch()

    def all(self):
        lines = (self._folder / "notes").read_text().splitlines()
        return [(int(pid), text) for pid, _, text in (line.partition(" ") for line in lines)]

    def texts(self):
        return [text for _, text in self.all()]

    async def until(self, wanted):
        """The process that wrote it."""
        return await until(lambda: next((pid for pid, text in self.all() if text == wanted), None))

    def release(self, name):
        (self._folder / name).touch()


def call(agent, script):
    """Lua that has a puppet run a script, and finishes with its value."""
    level = "=" * (script.count("finish(") + 1)
    return f"finish(AgentTool.call({agent}, [{level}[{script}]{level}]):unwrap())"
