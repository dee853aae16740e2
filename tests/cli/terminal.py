"""Runs the command as a separate process, on a terminal or on pipes."""

import os
import pty
import select
import signal
import subprocess
import sys

COMMAND = [sys.executable, "-m", "orchestrator"]


def piped(*arguments, input=""):
    return subprocess.run([*COMMAND, *arguments], input=input, capture_output=True, text=True)


class Terminal:
    def __init__(self, *arguments):
        self.fd, theirs = pty.openpty()
        self.screen = self._unread = ""
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdin=theirs,
            stderr=theirs,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(theirs)

    def until(self, text):
        while text not in self._unread:
            assert select.select([self.fd], [], [], 30)[0], self.screen
            chunk = os.read(self.fd, 65536).decode(errors="replace")
            self.screen += chunk
            self._unread += chunk
        self._unread = self._unread.partition(text)[2]

    def type(self, text):
        os.write(self.fd, text.encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        os.close(self.fd)
