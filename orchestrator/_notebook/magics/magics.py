"""The cell magics `%%lua`, `%%pysandbox` and `%%agent`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator._api.chat import Chat
from orchestrator._api.chat_access import add_files, conversation_of
from orchestrator._api.front_ends import block_on
from orchestrator._api.orchestrator import Orchestrator
from orchestrator._api.stream import Stream
from orchestrator._display.text import visible
from orchestrator._notebook.live.live import keep_trees, show_live_trees
from orchestrator._notebook.magics.advice import FOR_A_LIBRARY, advice_on
from orchestrator._notebook.magics.bundles import show_value_safely
from orchestrator._notebook.magics.cell_output import CellOutput, save_and_link
from orchestrator._notebook.magics.cell_text import hides_its_value, numbered_as_in_the_cell
from orchestrator._notebook.magics.cell_turn import CellTurn
from orchestrator._notebook.magics.chats import CellChat
from orchestrator._notebook.magics.frames import check_keeps_frames
from orchestrator._notebook.magics.options import Options, OrchestratorMagics, parse
from orchestrator._notebook.magics.tables import options_in_the_sandbox
from orchestrator._notebook.magics.variables import (
    blame_option,
    check_plain,
    copy_out,
    with_exact_values,
)
from orchestrator._records.dataframes import has_rows
from orchestrator._records.errors import ConfigError, OrchestratorError, OutcomeError
from orchestrator._spec.declarations.agent import Agent

_LANGUAGES = {"lua": "lua", "pysandbox": "python", "agent": None}


class Notebook(Agent):
    """Has no tools and no sub-agents."""


class Cells:
    def __init__(self, shell: Any, defaults: OrchestratorMagics) -> None:
        self.orchestrator = Orchestrator()
        self._shell = shell
        self._defaults = defaults
        self._chats: dict[tuple[str, str | None], CellChat] = {}

    def lua(self, line: str, cell: str) -> Any:
        """Run Lua in a sandbox, whose variables last from cell to cell.

        -i a,b               Copy these variables of the notebook in.
        -o a,b               Copy these global variables out.
        --agent Name         Use that agent's tools, sub-agents and settings.
        --file PATH          Copy a file or a folder into the working folder.
        --mount PATH         Let the sandbox read a folder where it is.
        --out FOLDER         Save the files that the cell makes there.
        --timeout S          Stop the cell after so many seconds.
        --sandbox-memory MB  Let the sandbox use so much memory.
        --model M            Use that model for sub-agents that have none.
        --timezone NAME      Make that zone the local one, as in Asia/Tokyo.
        --reset              Start with a fresh sandbox.

        `%config OrchestratorMagics` lists the options that can be set for every cell.
        """
        return self._run("lua", line, cell)

    def pysandbox(self, line: str, cell: str) -> Any:
        """Run Python in a sandbox. It takes the options of %%lua, and these:

        --dataframes         Allow pandas and numpy, as a DataFrame in -i does too.
        --import a,b         Allow these modules, such as matplotlib.
        """
        return self._run("pysandbox", line, cell)

    def agent(self, line: str, cell: str) -> Any:
        """Send the cell's text to an agent, in a conversation that lasts: %%agent Name

        It takes the options of %%pysandbox, apart from --agent. `-o name` assigns the answer.
        """
        return self._run("agent", line, cell)

    def _run(self, magic: str, line: str, cell: str) -> Any:
        token = keep_trees.set(True)
        try:
            return self._run_with_output(magic, parse(magic, line, self._defaults), cell)
        except OrchestratorError as error:
            # The error is raised so that "Run all" stops. IPython shows what this hook returns in
            # place of a traceback, which would hold only this package's frames.
            message = visible(str(error))
            vars(error)["_render_traceback_"] = lambda: [message]
            raise
        finally:
            keep_trees.reset(token)

    def _run_with_output(self, magic: str, options: Options, cell: str) -> Any:
        is_script = magic != "agent"
        agent = Notebook
        if options.agent is not None:
            agent = self._look_up("--agent" if is_script else "%%agent", options.agent)
        inputs = {name: self._look_up("-i", name) for name in options.inputs}
        cell = numbered_as_in_the_cell(cell, self._shell) if is_script else cell
        key = magic, None if is_script else options.agent
        chats = self._chats.setdefault(key, CellChat(self.orchestrator, _LANGUAGES[magic]))

        async def work(turn: CellTurn) -> tuple[Any, dict[str, Any]]:
            chat, lost = await chats.prepare(agent, options, inputs)
            turn.report_lost(lost, by_settings=True)
            return await (_script if is_script else _message)(chat, turn, cell, inputs, options)

        with CellOutput() as output:
            turn = CellTurn(output, is_script=is_script)
            try:
                value, outputs = block_on(self.orchestrator, partial(work, turn))
            except KeyboardInterrupt as interrupt:
                vars(interrupt)["_render_traceback_"] = lambda: [turn.after_an_interrupt]
                raise
            finally:
                save_and_link(turn.files, options.out, Path(self._shell.starting_dir), output)
        check_keeps_frames(outputs, self._shell.user_ns)
        self._shell.user_ns.update(outputs)
        if (language := _LANGUAGES[magic]) and hides_its_value(cell, language):
            return None
        show_value_safely(self._shell, value, turn.table_options, is_answer=not is_script)
        return value

    def _look_up(self, option: str, name: str) -> Any:
        if name not in self._shell.user_ns:
            raise ConfigError(f"{option} {name}: '{name}' is not defined in this notebook")
        return self._shell.user_ns[name]


async def _script(
    chat: Chat, turn: CellTurn, code: str, inputs: dict[str, Any], options: Options
) -> tuple[Any, dict[str, Any]]:
    """Run a cell as a snippet. Return its value, and the variables for the notebook."""
    inputs = with_exact_values(chat, inputs, is_script=True)
    try:
        if options.files is not None:
            await add_files(chat, options.files)
        outcome = await turn.run(chat, Stream(chat.eval, code, inputs=inputs))
    except ConfigError:
        await blame_option(chat, inputs, options, is_script=True)
        raise
    snippets = outcome.trace.children if outcome.trace else []
    if not outcome.ok:
        reason = outcome.reason
        if snippets and (advice := advice_on(snippets[-1])):
            message = reason.message.replace(FOR_A_LIBRARY, "").rstrip()
            reason = replace(reason, message=f"{message}\n{advice}")
        raise OutcomeError(reason)
    if has_rows(outcome.value):
        turn.table_options = await options_in_the_sandbox(chat, outcome.value)
    assigned = [name for node in snippets for name in node.details.get("assigned", ())]
    return outcome.value, await copy_out(chat, options.outputs, code, assigned)


async def _message(
    chat: Chat, turn: CellTurn, text: str, inputs: dict[str, Any], options: Options
) -> tuple[Any, dict[str, Any]]:
    """Send a cell to an agent. Return its answer, and the variables for the notebook."""
    spec = conversation_of(chat).spec
    task: Any = text.strip()
    has_sandbox = spec.uses_model and spec.config.language
    if inputs and not has_sandbox:
        task, inputs = {"task": task, **inputs}, {}
        if spec.uses_model:
            check_plain(task)
    inputs = with_exact_values(chat, inputs, is_script=False)
    try:
        files = options.files if options.files or has_sandbox else None
        stream = chat.stream(task, inputs=inputs or None, files=files)
        answer = (await turn.run(chat, stream)).unwrap()
    except ConfigError:
        await blame_option(chat, inputs, options, is_script=False)
        raise
    return answer, dict.fromkeys(options.outputs, answer)


_loaded: dict[Any, Cells] = {}
"""By shell. They outlast `%reload_ext`, which would otherwise lose every sandbox and chat."""


def load(shell: Any) -> None:
    if shell not in _loaded:
        defaults = OrchestratorMagics(parent=shell)
        shell.configurables.append(defaults)  # `%config` sets the options of these objects
        _loaded[shell] = Cells(shell, defaults)
    cells = _loaded[shell]
    for magic in (cells.lua, cells.pysandbox, cells.agent):
        shell.register_magic_function(magic, "cell")
    show_live_trees(shell)
