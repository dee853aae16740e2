"""A `CallHandler` for tests of the log, which records its calls and what the session had logged."""

import inspect
from contextlib import AsyncExitStack

from sandbox import Limits
from sandbox.embedding import EndSnippet, Interface, Session, SuspendCall


class Recorder:
    """`echo` gives its argument back, `ask` is suspended on its first try, and `finish` ends."""

    def __init__(self, **functions):
        self.functions = {"echo": lambda value=None: value, "ask": None, "finish": None} | functions
        self.interface = Interface(dict.fromkeys(self.functions))
        self.calls, self.answered, self.kills = [], [], 0

    @property
    def made(self):
        return [(call.number, call.name, *call.args, call.again) for call in self.calls]

    async def call(self, call):
        self.calls.append(call)
        if function := self.functions[call.name]:
            value = function(*call.args)
            return await value if inspect.isawaitable(value) else value
        if call.name == "finish":
            raise EndSnippet
        if not call.again:
            raise SuspendCall
        return call.args[0]

    async def on_answered(self, number):
        self.answered.append(number)

    async def last_calls(self, calls):
        return [
            {"name": call.name, "args": call.args, "answer": error or result}
            for call, result, error in calls
        ]

    def on_kill(self):
        self.kills += 1


class Sessions(AsyncExitStack):
    """Makes sessions of one language, and closes them at the end."""

    def __init__(self, language):
        super().__init__()
        self.language = language

    def new(self, **options):
        session = Session(self.language, **{"limits": Limits(timeout=20)} | options)
        self.push_async_callback(session.close)
        return session

    def copy(self, session, **options):
        return self.new(**state_of(session) | options)


def state_of(session):
    """What a store would read, at this moment."""
    return {"variables": session.variables, "files": session.files, "log": session.log}


UNREPLAYABLE = {
    "lua": "for _ = 1, 2e5 do os.clock() end",
    "python": "__import__('os').urandom(2**21) and None",
}
"""A snippet that takes more readings than a log holds. Only the snapshot then outlives a kill."""
