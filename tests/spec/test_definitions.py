import anyio
import pytest

import orchestrator
import sandbox
from orchestrator import Agent, Config, ConfigError, Orchestrator, OrchestratorError, delegate_to
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import Shout, agent


class Bare(Agent):
    """Sets nothing."""


class Undocumented(Agent):
    pass


class NeedsClient(Agent):
    """Needs an argument."""

    def __init__(self, client):
        self.client = client


class BadHandle(Agent):
    """Takes no task."""

    def handle(self):
        pass


def finish():
    pass


def unresolved(order: "Missing"):  # noqa: F821
    pass


def with_member(name, value):
    return type("Odd", (Agent,), {"__doc__": "Odd.", name: value})


@pytest.mark.parametrize(
    ("sub_agent", "fix"),
    [
        (Undocumented, "Undocumented needs a docstring"),
        (NeedsClient, "list an instance"),
        (BadHandle, r"must take \(self, task\)"),
        ("Shout", "is not an agent"),
        (with_member("tools", finish), "tools must be a list"),
        (with_member("tools", [lambda: 1]), "define the tool with `def`"),
        (with_member("tools", [dict]), r"list dict\(\) instead"),
        (with_member("tools", ["search"]), "must be a function, or an object"),
        (with_member("tools", [Shout]), "list it in `agents`"),
        (with_member("tools", [finish]), "'finish' names a built-in and a tool. Rename"),
        (with_member("tools", [unresolved]), "'Missing'.*top level"),
        (with_member("config", {"language": "lua"}), r"must be a Config\(...\)"),
        (with_member("config", Config(allow_imports=["no_such_module"])), "install it"),
        (with_member("returns", object()), "must be a type hint"),
        (with_member("agents", [Shout, Shout]), "'Shout' names a sub-agent and a sub-agent.*alias"),
        (with_member("agents", [delegate_to(Shout, alias="end")]), "keyword in Lua"),
        (with_member("agents", [delegate_to(Shout, alias="a b")]), "not a valid name"),
        (with_member("config", Config(model="openai:gpt-5.4")), "OPENAI_API_KEY"),
        (with_member("config", Config(model="anthropic:claude-haiku-4-5")), "ANTHROPIC_API_KEY"),
        (with_member("config", Config(model="no-such-model")), "provider:name"),
        (with_member("config", Config(model="groq:any")), "needs a library that is missing"),
    ],
)
def test_a_mistake_anywhere_in_the_tree_is_raised_before_any_model_call(sub_agent, fix):
    Lead = agent("Lead", "never", agents=[agent("Middle", agents=[sub_agent])])
    with pytest.raises(ConfigError, match=fix):
        orchestrator.run(Lead, "go")
    assert Lead.model.requests == []


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Config(max_iteration=3), "Did you mean 'max_iterations'"),
        (lambda: Config(sandbox_timeout=-1), r"sandbox_timeout=-1\).*greater than 0"),
        (lambda: Config(language="ruby"), "'lua' or 'python'"),
        (lambda: Config(model=3), "give a name such as"),
        (lambda: orchestrator.run(Bare, "go"), "Bare has no model.*ORCHESTRATOR_MODEL"),
        (lambda: orchestrator.run(Shout, "go", contxt={}), "Did you mean 'context'"),
        (lambda: orchestrator.run(agent(), object()), "type object is not plain data"),
        (lambda: orchestrator.run(delegate_to(Shout), "a"), "give the agent itself"),
        (lambda: anyio.run(Orchestrator().parallel, [Shout]), "a list of pairs"),
        (lambda: Orchestrator({"model": "x"}), "must be a Config"),
    ],
)
def test_a_bad_setting_names_the_fix(mistake, fix):
    with pytest.raises(ConfigError, match=fix):
        mistake()


def test_each_layer_overrides_only_the_fields_that_it_sets(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_MODEL", "no-such-model")
    with pytest.raises(ConfigError, match="no-such-model"):
        orchestrator.run(Bare, "go")

    class Own(Agent):
        """Sets two fields, one of them to its default."""

        config = Config(sandbox_timeout=7, language="lua")

    model = ScriptedModel(lambda request: request.instructions)
    base = Config(model=model, language="python", sandbox_timeout=5, binding_scope="iteration")
    prompt = orchestrator.run(Own, "go", config=base).value
    assert "Lua 5.4" in prompt and "7 s" in prompt and "starts with no variables" in prompt
    assert "9 s" in orchestrator.run(Own, "go", config=base, sandbox_timeout=9).value
    assert "may take" not in orchestrator.run(Own, "go", config=base, sandbox_timeout=None).value


def test_a_sub_agent_with_no_model_uses_its_callers():
    def reply(request):
        return code("finish(AgentTool.call(Bare, 'x').value)") if request.task == "go" else "same"

    assert orchestrator.run(agent(agents=[Bare]), "go", model=ScriptedModel(reply)).value == "same"


def test_an_agent_with_no_language_is_offered_no_code():
    Lead = agent("Lead", tool_call("search"), lambda request: request.last, language=None)
    assert "no tool" in orchestrator.run(Lead, "go").value
    assert (Lead.model.requests[0].tools, Lead.model.requests[0].instructions) == (
        [],
        "You are Lead.",
    )


def test_the_exports_are_the_promised_ones():
    assert sandbox.__all__ == [
        "Changes",
        "Image",
        "Limits",
        "Media",
        "Mount",
        "Result",
        "Sandbox",
        "SandboxError",
        "SandboxUnavailable",
        "SnippetError",
        "sequential",
    ]
    assert " ".join(orchestrator.__all__) == (
        "Agent ApprovalRequest Budget BudgetExceeded Cancel Changes Chat Config ConfigError "
        "Context ConversationBusy ConversationSummary HumanTool InvalidResult Mount Node Ok "
        "Orchestrator OrchestratorError Outcome "
        "OutcomeError QueueFull RateLimit Reason RunOptions StoreError Stream Submission "
        "ToolCall Usage delegate_to delegation idempotent needs_approval register_rates run "
        "sequential tool"
    )
    exported = [getattr(orchestrator, name) for name in orchestrator.__all__]
    errors = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, Exception)]
    assert len(errors) == 8 and all(issubclass(kind, OrchestratorError) for kind in errors)
