"""Starts Temporal workers with the `orchestrator worker` command, as a user would."""

import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import preloaded
from tests.processes import until, wait_until
from tests.servers import clean_environment

TEAM = Path(__file__).with_name("team.py")
ROOT = TEAM.parents[2]
QUICK_TO_MISS = ["--heartbeat", "0.1"]
"""For a worker that a test will kill, so that Temporal notices in 5 s instead of 10."""


@contextmanager
def workers_on(temporal, store, *queues, file=TEAM, options=(), launch=preloaded.Popen):
    """Start one worker for each queue named, and yield the processes once they are all serving.

    Each process has an `output()` method, which returns what it has printed so far.
    """
    with ExitStack() as stack:
        started = []
        for queue in queues:
            log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            command = [sys.executable, "-m", "orchestrator", "worker", file, *options]
            command += ["--temporal", temporal, "--queue", queue, "--store", store]
            output = stack.enter_context(log.open("w"))
            worker = launch(
                command, cwd=ROOT, env=clean_environment(), stdout=output, stderr=output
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
    """The test's side of the `note` and `wait_for` tools in team.py, which run on the workers.

    It reads the notes that they write, and creates the files that they wait for.
    """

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
        """Wait for a note with this text, and return the id of the process that wrote it."""
        return await until(lambda: next((pid for pid, text in self.all() if text == wanted), None))

    def release(self, name):
        (self._folder / name).touch()

    def withdraw(self, name):
        (self._folder / name).unlink(missing_ok=True)


def call(agent, script):
    """Return Lua that makes `agent`, a Puppet, run `script`, and then finishes with its value."""
    level = "=" * (script.count("finish(") + 1)
    return f"finish(AgentTool.call({agent}, [{level}[{script}]{level}]):unwrap())"


def long_lived(agent, script):
    """Return Lua that does as `call` does, but with a long-lived agent."""
    return call(f"AgentTool.start_link({agent}).value", script)
