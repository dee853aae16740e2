"""The cell magics `%%lua`, `%%pysandbox` and `%%agent`."""

import argparse
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NoReturn

from IPython.core.error import UsageError

from orchestrator._api.chat import Chat
from orchestrator._api.front_ends import block_on, conversation_of, copy_variables, redefine
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._core.listeners import GLOBAL_LISTENERS, Listener
from orchestrator._display.text import visible
from orchestrator._notebook.live import LiveTrees, keep_trees
from orchestrator._records.errors import ConfigError, OrchestratorError, OutcomeError
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.text import listed
from orchestrator._spec.agent import Agent


class Notebook(Agent):
    """Has no tools and no sub-agents."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(f"%%{magic}", add_help=False)
        self.add_argument("agent" if magic == "agent" else "--agent", metavar="Name")
        self.add_argument(
            "-i", dest="inputs", metavar="name", action="extend", type=_names, default=[]
        )
        self.add_argument(
            "-o", dest="outputs", metavar="name", action="extend", type=_names, default=[]
        )
        self.add_argument("--timeout", metavar="seconds", type=float)
        self.add_argument("--reset", action="store_true")
        self.add_argument("--model")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


def _names(text: str) -> list[str]:
    names = text.split(",")
    if not all(name.isidentifier() for name in names):
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable's name")
    return names


def _value_of(outcome: Ok | Cancel) -> Any:
    if not outcome.ok and outcome.pending:
        tools = listed(list(dict.fromkeys(request.tool for request in outcome.pending)))
        message = (
            f"The call to {tools} needs a person, and a cell magic cannot pause for one, so it was "
            "not made. Use chat = await Orchestrator().start(...) and then chat.approve or "
            "chat.answer. For questions, HumanTool(ask_in_notebook) also works in a magic."
        )
        raise OutcomeError(replace(outcome.reason, message=message))
    return outcome.unwrap()


class Cells:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.orchestrator = Orchestrator()
        self._namespace = namespace
        self._chats: dict[tuple[str, str], Chat] = {}

    def lua(self, line: str, cell: str) -> Any:
        """Run Lua in a sandbox: %%lua [--agent Name] [-i name] [-o name] [--timeout S] [--reset]"""
        return self._script("lua", _Parser("lua").parse_args(shlex.split(line)), cell)

    def pysandbox(self, line: str, cell: str) -> Any:
        """Run Python in a sandbox. It takes the options of %%lua."""
        return self._script("python", _Parser("pysandbox").parse_args(shlex.split(line)), cell)

    def agent(self, line: str, cell: str) -> Any:
        """Talk to an agent: %%agent Name [-i name] [-o name] [--timeout S] [--model M] [--reset]"""
        options = _Parser("agent").parse_args(shlex.split(line))

        async def converse() -> Any:
            chat = await self._chat(("agent", options.agent), options)
            task: Any = cell.strip()
            inputs = {name: self._look_up(name) for name in options.inputs}
            spec = conversation_of(chat).spec
            if inputs and spec.uses_model and spec.config.language:
                await copy_variables(chat, inputs)
                task += f"\n\nThese variables are set in your sandbox: {', '.join(inputs)}."
            elif inputs:
                task = {"task": task, **inputs}
            answer = _value_of(await chat.call(task))
            self._namespace.update(dict.fromkeys(options.outputs, answer))
            return answer

        return self._run(converse)

    def _script(self, language: str, options: argparse.Namespace, code: str) -> Any:
        printed: list[str] = []

        async def run() -> Any:
            chat = await self._chat(("script", language), options, language=language)
            inputs = {name: self._look_up(name) for name in options.inputs}
            outcome = await chat.eval(code, inputs=inputs)
            printed.append(outcome.output)
            value = _value_of(outcome)
            for name in options.outputs:
                copy = await copy_variables(chat, {}, name)
                if copy is None and language == "lua":
                    raise ConfigError(f"-o {name}: the sandbox has no such global. Is it `local`?")
                self._namespace[name] = copy
            return value

        try:
            return self._run(run)
        finally:
            print(visible("".join(printed)), end="")

    async def _chat(
        self, key: tuple[str, str], options: argparse.Namespace, **settings: Any
    ) -> Chat:
        agent = self._look_up(options.agent) if options.agent else Notebook
        settings |= {"binding_scope": "conversation", "idle_timeout": None}
        if options.timeout is not None:
            settings["sandbox_timeout"] = options.timeout
        if options.model:
            settings["model"] = options.model
        if options.reset and key in self._chats:
            await self._chats.pop(key).stop()
        if key in self._chats:
            redefine(self.orchestrator, self._chats[key], agent, **settings)
        else:
            self._chats[key] = await self.orchestrator.start(agent, **settings)
        return self._chats[key]

    def _run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        token = keep_trees.set(True)
        try:
            return block_on(self.orchestrator, work)
        except OrchestratorError as error:
            # The error is raised so that "Run all" stops. IPython shows what this hook returns in
            # place of a traceback, which would hold only this package's frames.
            message = visible(str(error))
            vars(error)["_render_traceback_"] = lambda: [message]
            raise
        finally:
            keep_trees.reset(token)

    def _look_up(self, name: str) -> Any:
        if name not in self._namespace:
            raise ConfigError(f"'{name}' is not defined in this notebook")
        return self._namespace[name]


def load(shell: Any) -> None:
    cells = Cells(shell.user_ns)
    for magic in (cells.lua, cells.pysandbox, cells.agent):
        shell.register_magic_function(magic, "cell")
    GLOBAL_LISTENERS[:] = [Listener(LiveTrees())]
