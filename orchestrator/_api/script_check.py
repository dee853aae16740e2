"""Checks a script in a conversation that takes no turn, and that no store or listener hears of."""

from typing import Any

from orchestrator._core.conversation.conversation import Conversation
from orchestrator._core.run import Run
from orchestrator._core.tree.cancellation import shielded
from orchestrator._records.errors import CancelCall, OutcomeError
from orchestrator._spec.declarations.agent import AgentLike
from orchestrator._spec.reading.tasks import host_attachments, script_for
from sandbox import SnippetError


async def check_script(run: Run, agent: AgentLike, code: str, inputs: Any) -> list[SnippetError]:
    target, root, script = run.target(agent, scripts_only=True), run.root_scope(), script_for(code)
    given = await host_attachments(target.spec, inputs, run.options.files, for_a_script=True)
    conversation = run.runtime.create_agent(target, None, root.context, root, False)
    assert isinstance(conversation, Conversation)
    try:
        conversation.attach(given)
        return await conversation.check(script.code)
    except CancelCall as cancel:
        raise OutcomeError(cancel.reason) from None
    finally:
        await shielded(conversation.aclose)
