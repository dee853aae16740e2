"""Asks a person, in a notebook, about a request that a paused tree waits for."""

from orchestrator._notebook.questions import ask_in_notebook
from orchestrator._records.approvals import ApprovalRequest, Decision
from orchestrator._records.text import as_json


async def ask_for_decision(request: ApprovalRequest) -> Decision:
    """Show a request under the running cell, and wait for the person's reply."""
    if request.kind == "question":
        return Decision(True, await ask_in_notebook(request.arguments["question"]))
    question = f"Approve {request.tool} {as_json(request.arguments)}? [y, n]"
    return Decision((await ask_in_notebook(question)).strip().lower() == "y")
