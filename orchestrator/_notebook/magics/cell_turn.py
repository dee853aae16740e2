"""Takes a cell's turn to its end: shows its events as they come, and asks for each approval."""

from typing import Any

from IPython.core.error import StdinNotImplementedError

from orchestrator._api.chat import Chat
from orchestrator._api.chat_access import take_rewritten_files
from orchestrator._api.stream import Stream
from orchestrator._notebook.magics.advice import advice_on
from orchestrator._notebook.magics.cell_output import CellOutput, ShownReply
from orchestrator._notebook.widgets.forms import ask_for_decision
from orchestrator._records import events
from orchestrator._records.approvals import AWAITING_APPROVAL, ApprovalRequest
from orchestrator._records.errors import OrchestratorError
from orchestrator._records.outcome import Cancel, Ok
from orchestrator._records.trace import Node
from sandbox import Image
from sandbox.embedding import cut, run_in_thread

_SETBACKS = {"refused": "was refused", "timeout": "timed out", "memory": "ran out of memory"}
_NAMES_LENGTH = 2000


class CellTurn:
    """Shows what the cell's own agent prints and says, and the pictures of its whole tree.

    Args:
        output: Where it all goes.
        is_script: Whether the cell is the snippet, so that the snippet's error is the cell's.
    """

    def __init__(self, output: CellOutput, *, is_script: bool) -> None:
        self.files: dict[str, bytes] = {}
        """The files that the turn wrote."""
        self.table_options: dict[str, Any] = {}
        """The display options that the sandbox has for the cell's value."""
        self._output = output
        self._is_script = is_script
        self._printed: list[str] = []
        """What has been shown of the running snippet's output."""
        self._latest: tuple[Node, ShownReply] | None = None
        self._shown: dict[int, Image] = {}
        self._named_as_lost: set[str] = set()
        self._snippet: Node | None = None
        self._calls: dict[str, Node] = {}
        """The node of each request for a person, by the request's id."""

    @property
    def after_an_interrupt(self) -> str:
        """The line that says what has become of the sandbox's variables."""
        node = self._snippet
        if not node or not (node.status == "cancelled" or node.error == AWAITING_APPROVAL):
            return "Interrupted. The run was stopped."
        before = "this cell" if self._is_script else "the agent's last snippet"
        return f"Interrupted. The sandbox's variables are back as they were before {before}."

    def report_lost(self, names: list[str], *, by_settings: bool = False) -> None:
        if new := [name for name in names if name not in self._named_as_lost]:
            self._named_as_lost.update(new)
            cause = "in the change of settings" if by_settings else "with the sandbox's process"
            self._note_names(f"Lost {cause}, so define them again", new)

    async def run(self, chat: Chat, stream: Stream[Any]) -> Ok | Cancel:
        outcome = await self._follow(stream)
        while outcome.pending:
            await run_in_thread(self._output.flush)  # what led to a request is shown above it
            request = outcome.pending[0]
            reply_stream = await _reply_to(request, self._calls.get(request.id), chat)
            outcome = await self._follow(reply_stream)
        self.files |= take_rewritten_files(chat)
        if self._latest and outcome.ok and isinstance(outcome.value, str):
            _, reply = self._latest
            if "".join(reply.pieces).strip() == outcome.value.strip():
                self._take_back(reply)  # the cell's value shows it from here on
        return outcome

    async def _follow(self, stream: Stream[Any]) -> Ok | Cancel:
        async with stream:
            async for event in stream:
                self._on_event(event)
        outcome = stream.outcome
        self._show_images(outcome.media)  # the stream may have dropped the events of some
        self.files |= outcome.files
        return outcome

    def _on_event(self, event: events.Event) -> None:
        node = event.node
        if isinstance(event, events.SnippetStarted) and event.depth == 0:
            self._snippet = node
        elif isinstance(event, events.SnippetEnded):
            if event.depth == 0:
                self._on_end_of_snippet(node)
            self._show_images(node.images)
        elif isinstance(event, events.ApprovalRequested):
            self._calls[event.request.id] = node
        elif isinstance(event, events.OutputDelta) and event.depth == 0:
            if not self._output.is_full:
                self._printed.append(event.text)
                self._output.print(event.text)
        elif isinstance(event, events.TextDelta) and event.depth == 0:
            if not (self._latest and self._latest[0] is node):
                self._latest = node, ShownReply()
            self._latest[1].pieces.append(event.text)
            self._output.redraw(self._latest[1])
        elif self._latest and self._latest[0] is node:
            reply = self._latest[1]
            if isinstance(event, events.DeltasDiscarded):
                self._take_back(reply)
            elif isinstance(event, events.ModelEnded):
                reply.is_whole = True
                self._output.redraw(reply)

    def _take_back(self, reply: ShownReply) -> None:
        reply.pieces = []
        self._output.redraw(reply)

    def _on_end_of_snippet(self, node: Node) -> None:
        printed, self._printed = "".join(self._printed), []
        # The node has the end of a long output, and ahead of the output, what tools said.
        notes, found, rest = node.output.partition(printed) if printed else ("", "", node.output)
        if found or not printed:
            self._output.print(notes + rest)
        elif self._output.is_full:
            self._output.print(node.output)
        if self._is_script and node.error:
            return  # the cell's error says the rest
        self.report_lost(node.details.get("lost", []))
        if names := node.details.get("reset"):
            self._note_names(
                "Too large to save, and so back to the values that -i gave them", names
            )
        # It is usual for a model to try a file's name that is not there.
        if node.error in _SETBACKS and (advice := advice_on(node)):
            self._output.note(f"The agent's code {_SETBACKS[node.error]}. {advice}")

    def _note_names(self, words: str, names: list[str]) -> None:
        self._output.note(f"{words}: {cut(', '.join(names), _NAMES_LENGTH)}.")

    def _show_images(self, images: list[Image]) -> None:
        for image in images:
            if id(image) not in self._shown:
                self._shown[id(image)] = image
                self._output.show_image(image)


async def _reply_to(request: ApprovalRequest, call: Node | None, chat: Chat) -> Stream[Any]:
    try:
        decision = await ask_for_decision(request, call)
    except StdinNotImplementedError:
        raise OrchestratorError(
            f"The call to {request.tool} needs a person, and this front end cannot ask one, so it "
            "was not made."
        ) from None
    if not decision.approved:
        return Stream(chat.deny, request.id, decision.text)
    if request.kind == "question":
        return Stream(chat.answer, request.id, decision.text)
    return Stream(chat.approve, request.id)
