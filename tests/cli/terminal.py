"""Runs the command as a separate process, on a terminal or on pipes."""

import os
import pty
import select
import subprocess
import sys

from tests import preloaded

COMMAND = [sys.executable, "-m", "orchestrator"]


def piped(*arguments, input=""):
    return preloaded.run([*COMMAND, *arguments], input)


class Terminal:
    def __init__(self, *arguments, typed_ahead=""):
        self.fd, theirs = pty.openpty()
        self.type(typed_ahead)
        self.screen = self._unread = ""
        self.process = preloaded.Popen(
            [*COMMAND, *arguments],
            stdin=theirs,
            stderr=theirs,
            stdout=subprocess.PIPE,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"},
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
        self.process.__exit__()
        os.close(self.fd)
