"""An agent's `instructions` and `check_result`."""

import pytest
from pydantic import BaseModel

import orchestrator
from orchestrator import Agent, Config, ConfigError, Context, Orchestrator, delegation, tool
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import agent

TELLS = ScriptedModel(lambda request: request.instructions, repeat=True)


def with_members(**members):
    return type("Odd", (Agent,), {"__doc__": "Odd.", **members})


def prompt_of(subject, **options):
    return orchestrator.run(subject, "go", model=TELLS, language=None, **options).unwrap()


async def greet(self, context: Context):
    return f"Serve {context['user']}."


@pytest.mark.parametrize(
    "instructions",
    [
        "\n    Serve Ada.\n    ",
        lambda self: "Serve Ada.",
        greet,
        property(lambda self: "Serve Ada."),
        staticmethod(lambda: "Serve Ada."),
        classmethod(greet),
    ],
)
def test_instructions_follow_the_docstring_or_stand_in_its_place(instructions):
    context = {"user": "Ada"}
    assert (
        prompt_of(with_members(instructions=instructions), context=context) == "Odd.\n\nServe Ada."
    )
    alone = with_members(instructions=instructions, __doc__=None)
    assert prompt_of(alone, context=context) == prompt_of(alone(), context=context) == "Serve Ada."


def test_init_can_set_them():
    class Named(Agent):
        def __init__(self):
            self.instructions = "Serve Ada."

    assert prompt_of(Named) == "Serve Ada."


async def test_they_are_asked_for_at_each_turn_and_again_after_a_resume(tmp_path):
    users = iter(["Ada", "Bo", "Cy"])
    lead = with_members(instructions=lambda self: next(users), config=Config(model=TELLS))
    store = f"sqlite:///{tmp_path}/agents.db"
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(lead)
        prompts = [(await chat.call("go")).value for _ in range(2)]
    async with Orchestrator(store=store) as orc:
        prompts.append((await (await orc.resume(lead, chat.id)).call("go")).value)
    starts, ends = zip(*(prompt.rsplit("\n\n", 1) for prompt in prompts), strict=True)
    assert ends == ("Ada", "Bo", "Cy") and len(set(starts)) == 1


def test_a_caller_is_told_what_a_sub_agent_with_only_instructions_does():
    helper = with_members(__doc__=None, instructions="You translate.\n\nNever use slang.")
    prompt = orchestrator.run(agent(agents=[helper]), "go", model=TELLS).value
    assert "Odd\n    You translate." in prompt and "slang" not in prompt


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"instructions": lambda self: 1 / 0}, "Odd.instructions failed: ZeroDivisionError"),
        ({"instructions": property(lambda self: 1 / 0)}, "Odd.instructions failed"),
        ({"instructions": lambda self: ["a"]}, "must give text, not list"),
        ({"instructions": property(lambda self: ["a"])}, "Odd.instructions failed"),
        ({"check_result": lambda self, result: 1 / 0}, "Odd.check_result failed"),
    ],
)
def test_a_method_that_fails_ends_the_turn(members, message):
    reason = orchestrator.run(with_members(**members), "go", model=TELLS).reason
    assert reason.error == "failed" and message in reason.message


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"instructions": lambda self, user: ""}, r"instructions must take \(self\)"),
        ({"check_result": lambda self: None}, r"check_result must take \(self, result\)"),
        ({"check_result": tool(lambda self, result: None, timeout=1)}, "cannot be marked"),
        ({"instructions": " ", "__doc__": None}, "needs a docstring, or `instructions`"),
    ],
)
def test_a_method_that_cannot_be_called_is_refused_before_any_request(members, message):
    lead = agent("Lead", "never", agents=[with_members(**members)])
    with pytest.raises(ConfigError, match=message):
        orchestrator.run(lead, "go")
    assert lead.model.requests == []


class Quote(BaseModel):
    total: int


class Seller(Agent[Quote]):
    """You quote."""

    async def check_result(self, result: Quote, context: Context):
        return None if result.total >= context["least"] else "That is below cost."


@pytest.mark.parametrize("first", [tool_call("final_result", total=1), None])
async def test_a_rejected_answer_sends_the_model_back_with_the_reason(orc, pick, first):
    first = first or code(pick("finish{total = 1}", "finish({'total': 1})"))
    model = ScriptedModel(first, tool_call("final_result", total=5))
    assert (await orc.execute(Seller, "go", model=model, context={"least": 5})).value.total == 5
    assert "That is below cost." in model.requests[1].last


def test_rejections_count_as_retries():
    model = ScriptedModel(tool_call("final_result", total=1), repeat=True)
    reason = orchestrator.run(Seller, "go", model=model, context={"least": 5}, max_retries=1).reason
    assert (reason.error, reason.content, len(model.requests)) == (
        "invalid_result",
        Quote(total=1),
        2,
    )


def test_the_answer_of_handle_is_checked_too():
    odd = with_members(handle=lambda self, task: task, check_result=lambda self, text: text == "a")
    assert orchestrator.run(odd, "a").value == "a"
    assert orchestrator.run(odd, "b").reason.error == "invalid_result"


def as_contract(name):
    def method(self, text: str):
        """Review."""

    method.__name__ = name
    return {name: delegation(method)}


def as_tool(name):
    def review(self, text: str = ""):
        """Review."""

    def list_it(self):
        self.tools = [getattr(self, name)]

    return {name: review, "__init__": list_it}


def as_helper(name):
    return {name: lambda self, one, other: None, "guard": lambda self, code: self.check_result}


def as_data(name):
    return {name: ["a", "b"]}


@pytest.mark.parametrize("name", ["instructions", "check_result"])
@pytest.mark.parametrize("use", [as_contract, as_tool, as_helper, as_data])
def test_a_class_that_has_its_own_use_for_a_name_is_told_to_rename_it(use, name):
    odd = with_members(**use(name))
    for subject in (odd, odd()):
        with pytest.raises(ConfigError, match=rf"Odd\.{name} .* rename it"):
            prompt_of(subject)
