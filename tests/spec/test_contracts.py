import pytest
from pydantic import BaseModel

import orchestrator
from orchestrator import (
    Agent,
    Budget,
    Config,
    ConfigError,
    Context,
    InvalidResult,
    RateLimit,
    delegate_to,
    delegation,
)
from orchestrator.testing import ScriptedModel, code, tool_call
from tests.agents import Echo, Held, Shout, agent


class Summary(BaseModel):
    points: list[str]
    tags: dict[str, str] = {}


class Inputs(BaseModel):
    text: str
    limit: int = 5


SUMMARY_SCHEMA = {
    "type": "object",
    "properties": {"points": {"type": "array"}, "tags": {"type": "object"}},
    "required": ["points"],
}
INPUT_SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "limit": {"type": "integer"}},
    "required": ["text"],
}


class OwnSummary:
    @classmethod
    def to_json_schema(cls):
        return SUMMARY_SCHEMA


class OwnInputs:
    def to_json_schema(self):
        return INPUT_SCHEMA


FORMS = {
    "hints": (None, Summary),
    "pydantic": (Inputs, Summary),
    "json schema": (INPUT_SCHEMA, SUMMARY_SCHEMA),
    "to_json_schema": (OwnInputs, OwnSummary),
}


def echo_task(request):
    return tool_call("final_result", points=[request.task], tags=[])


def summarizer(*replies, inputs=None, returns=Summary, **options):
    class Summarizer(Agent):
        """You condense documents."""

        model = ScriptedModel(*replies or [echo_task], repeat=True)
        config = Config(model=model)

        @delegation(returns=returns, schema=inputs, **options)
        def summarize(self, text: str, limit: int = 5) -> str:
            """Condense a document."""
            return f"{limit}:{text}"

        @delegation
        async def title(self, text: str, context: Context) -> str:
            """Name a document."""
            return f"{context.get('user')}:{text}"

    return Summarizer


@pytest.fixture(params=FORMS.values(), ids=FORMS)
def Summarizer(request):
    return summarizer(inputs=request.param[0], returns=request.param[1])


async def test_a_snippet_calls_a_contract_and_gets_data(orc, pick, Summarizer):
    script = pick(
        "Summarizer.summarize{text = 'a', limit = 2, undeclared = 1}:unwrap()",
        "Summarizer.summarize(text='a', limit=2, undeclared=1).unwrap()",
    )
    Lead = agent(agents=[Summarizer])
    assert (await orc.eval(Lead, script)).unwrap() == {"points": ["2:a"], "tags": {}}
    assert (await orc.eval(Lead, "Summarizer.summarize('b').value['points']")).value == ["5:b"]


async def test_missing_or_mistyped_arguments_raise_before_the_callee_runs(orc, pick, Summarizer):
    for arguments in pick(
        ["{limit = 1}", "{text = 'a', limit = 'x'}"], ["(limit=1)", "('a', 'x')"]
    ):
        outcome = await orc.eval(agent(agents=[Summarizer]), f"Summarizer.summarize{arguments}")
        assert "bad call to Summarizer.summarize" in outcome.reason.message
    assert Summarizer.model.requests == []


def test_the_host_calls_a_contract(Summarizer):
    value = orchestrator.run(Summarizer.summarize, {"text": "a"}).value
    assert dict(value) == {"points": ["5:a"], "tags": {}}
    with pytest.raises(ConfigError, match="text"):
        orchestrator.run(Summarizer().summarize, {})


def test_a_model_calls_contracts_as_native_tools_with_no_snippet(Summarizer):
    calls = [
        tool_call("Summarizer_summarize", text="a"),
        tool_call("Summarizer_summarize", txt="b"),
    ]
    Lead = agent("Lead", calls, "done", agents=[Summarizer], language=None)
    outcome = orchestrator.run(Lead, "go")
    first, second = Lead.model.requests
    assert first.tools == ["Summarizer_summarize", "Summarizer_title"]
    good, bad = (part.content for part in second.messages[-1].parts)
    assert good == '{"points": ["5:a"], "tags": {}}' and "bad call" in bad
    assert "snippet" not in {node.kind for node in outcome.trace.walk()}
    assert "Lead" not in Summarizer.model.requests[0].instructions


async def test_a_native_call_is_under_the_sandbox_timeout(orc):
    class Slow(Held):
        @delegation
        def work(self):
            """Takes for ever."""
            return "wait"

    slow = Slow()
    Lead = agent(
        "Lead", tool_call("Slow_work"), lambda r: r.last, agents=[slow], sandbox_timeout=0.1
    )
    outcome = await orc.execute(Lead, "go")
    assert '"error": "timeout"' in outcome.value and outcome.trace.children[1].error == "timeout"
    assert slow.cancelled == ["wait"]


async def test_a_contract_stands_wherever_an_agent_does(orc, pick):
    script = pick(
        """local s = Summarizer.summarize
        local function again(prev) return {text = prev.points[1]} end
        return {AgentTool.call(s, {text = 'a'}), AgentTool.parallel{{s, {text = 'b'}}}.value[1],
                AgentTool.pipeline{{s, {text = 'c'}}, {s, again}}.value,
                AgentTool.call(AgentTool.start_link(s).value, {text = 'd'}).value}""",
        """s = Summarizer.summarize
again = lambda prev: {'text': prev['points'][0]}
[AgentTool.call(s, {'text': 'a'}), AgentTool.parallel([(s, {'text': 'b'})]).value[0],
 AgentTool.pipeline([(s, {'text': 'c'}), (s, again)]).value,
 AgentTool.call(AgentTool.start_link(s).value, {'text': 'd'}).value]""",
    )
    (_, first), *rest = (await orc.eval(agent(agents=[summarizer()]), script)).unwrap()
    assert [x["points"] for x in (first, *rest)] == [["5:a"], ["5:b"], ["5:5:c"], ["5:d"]]


def test_one_parameter_may_take_the_whole_input_or_be_a_model():
    class Clerk(Agent):
        """Files things."""

        def handle(self, task):
            return task

        @delegation(schema=Inputs)
        def whole(self, inputs):
            """Takes all of it."""
            return inputs.limit

        @delegation(description="Takes a model.")
        def model(self, schema: Inputs):
            return schema.limit

    assert orchestrator.run(Clerk.whole, {"text": "a"}).value == 5
    assert orchestrator.run(Clerk.model, {"schema": {"text": "a", "limit": 2}}).value == 2
    assert orchestrator.run(Clerk.model, {"text": "a", "limit": 3}).value == 3


@pytest.mark.parametrize("returns", [Summary, SUMMARY_SCHEMA])
async def test_an_invalid_result_is_retried_and_never_reaches_the_caller(orc, returns):
    Summarizer = summarizer("just prose", tool_call("final_result", title="x"), returns=returns)
    outcome = await orc.eval(agent(agents=[Summarizer]), "Summarizer.summarize('a').reason")
    assert outcome.value["error"] == "invalid_result"
    assert (outcome.value["missing"], outcome.value["content"]) == (["points"], {"title": "x"})
    assert len(Summarizer.model.requests) == 4


async def test_on_invalid_raise_reaches_the_host_through_whatever_catches(orc, pick):
    Lead = agent(agents=[summarizer("prose", on_invalid="raise")])
    script = pick(
        "pcall(AgentTool.gather, {{Summarizer.summarize, 'a'}, {Summarizer.summarize, 'b'}})",
        "try: AgentTool.gather([(Summarizer.summarize, 'a')] * 2)\nexcept BaseException: pass",
    )
    with pytest.raises(InvalidResult) as raised:
        await orc.eval(Lead, script)
    assert raised.value.reason.content == "prose"


@pytest.mark.parametrize(
    ("site", "keywords"),
    [
        ({"only": ["summarize"]}, {}),
        ({"exclude": ["title"]}, {}),
        ({}, {"delegations": ["summarize"]}),
        ({}, {"delegations": ["Writer.summarize"]}),
    ],
)
async def test_narrowing_leaves_the_named_contracts_and_closes_all_else(orc, site, keywords):
    Lead = agent("Lead", "done", agents=[delegate_to(summarizer(), alias="Writer", **site)])
    assert (await orc.eval(Lead, "Writer.summarize('a').ok", **keywords)).value
    for closed in (
        "Writer.title('a')",
        "AgentTool.call('Writer.title', 'a')",
        "AgentTool.call(Writer, 'a')",
        "AgentTool.start_link(Writer)",
        "AgentTool.start_link(Writer.summarize)",
    ):
        assert (await orc.eval(Lead, closed, **keywords)).reason.error == "runtime"
    await orc.execute(Lead, "go", **keywords)
    assert Lead.model.requests[0].tools == ["run_code", "Writer_summarize"]
    assert "Writer.title" not in Lead.model.requests[0].instructions


def test_delegations_false_removes_every_sub_agent_for_one_action_or_one_execute():
    class Editor(Agent):
        """You edit."""

        agents = [Shout]
        config = Config(model=ScriptedModel(code("finish(Shout ~= nil)")))

        @delegation(delegations=False)
        def alone(self):
            """Works alone."""
            return "go"

    assert orchestrator.run(Editor.alone).value is False
    assert orchestrator.run(Editor, "go", delegations=False).value is False
    assert orchestrator.run(Editor, "go").value is True


class TestCallSite:
    def test_a_new_model_takes_none_of_the_old_settings_and_leaves_the_class_alone(self):
        Child = agent("Child", "own", model_settings={"openai_store": True, "temperature": 1})
        other = ScriptedModel("other")
        sites = [
            delegate_to(Child, alias="Moved", model=other, model_settings={"max_tokens": 9}),
            delegate_to(Child, alias="Tuned", model_settings={"temperature": 0}),
            Child,
        ]
        script = "finish(AgentTool.pipeline{{Moved, 'a'}, {Tuned, 'a'}, {Child, 'a'}}.value)"
        assert orchestrator.run(agent("Lead", code(script), agents=sites), "go").value == "own"
        assert [request.settings for request in other.requests + Child.model.requests] == [
            {"max_tokens": 9},
            {"openai_store": True, "temperature": 0},
            {"openai_store": True, "temperature": 1},
        ]

    @pytest.mark.parametrize(
        "context", [{"user": "u2"}, lambda old: {"user": old["user"][0] + "2"}]
    )
    async def test_its_context_is_laid_over_the_callers(self, orc, context):
        class Reader(Agent):
            """Reads its context."""

            def handle(self, task, context: Context):
                return dict(context)

        Lead = agent(agents=[delegate_to(Reader, context=context)])
        outcome = await orc.eval(
            Lead, "AgentTool.call(Reader).value", context={"user": "u1", "k": 1}
        )
        assert outcome.value == {"user": "u2", "k": 1}

    def test_context_reaches_a_contract_and_its_caller_cannot_set_it(self):
        Summarizer = summarizer(lambda request: request.task)
        task = {"text": "a", "context": {"user": "root"}}
        assert orchestrator.run(Summarizer.title, task, context={"user": "u"}).value == "u:a"


def undescribed():
    class Vague(Agent):
        """Says nothing about its contract."""

        @delegation()
        def work(self, text: str):
            return text


def lead_of(*agents, tools=(), **keywords):
    return lambda: orchestrator.run(agent(agents=agents, tools=tools), "go", **keywords)


def Writer():
    pass


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Budget(max_call=3), "Did you mean 'max_calls'"),
        (lambda: Budget(max_tokens=-1), "max_tokens=-1.*greater than or equal to 0"),
        (lambda: Budget(max_cost=float("nan")), "max_cost"),
        (lambda: Budget(rates={"input": 1}), "give input and output"),
        (lambda: Budget(on_exceeded="stop"), "'cancel' or 'raise'"),
        (lambda: RateLimit(key="k", window=0), "greater than 0"),
        (lambda: delegation(return_=Summary), "delegation has no setting 'return_'.*'returns'"),
        (lambda: delegate_to(Shout, alais="A"), "Did you mean 'alias'"),
        (lambda: delegate_to(Shout, budget=3), "Budget"),
        (undescribed, "Vague.work has no description.*docstring"),
        (lead_of(delegate_to(summarizer(), only=["summarise"])), "Did you mean 'summarize'"),
        (lead_of(delegate_to(summarizer(), exclude=["x"])), "It has: summarize, title"),
        (lead_of(summarizer(), delegations=["x"]), "Choose from: Summarizer"),
        (lead_of(summarizer(), summarizer()), "alias="),
        (lead_of(delegate_to(Shout, alias="Writer"), tools=[Writer]), "a tool and a sub-agent"),
        (lead_of(delegate_to(Shout, alias="class"), language="python"), "keyword in Python"),
        (lead_of(summarizer().summarize), r"delegate_to\(Summarizer, only="),
        (lead_of(summarizer(returns={"type": "record"})), "must be a type hint"),
        (lead_of(summarizer(inputs=SUMMARY_SCHEMA)), "does not fit its schema"),
        (lead_of(budget=Budget(max_cost=1)), "Lead.*no known price.*rates="),
        (
            lead_of(delegate_to(summarizer(), budget=Budget(max_cost=1))),
            "Summarizer.*no known price",
        ),
        (lead_of(summarizer(budget=Budget(max_cost=1))), "Summarizer.*no known price"),
    ],
)
def test_a_bad_definition_names_the_fix(mistake, fix):
    with pytest.raises(ConfigError, match=fix):
        mistake()


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({"type": "number", "multipleOf": 0.01}, float("nan")),
        ({"type": "number", "multipleOf": 0.01}, float("inf")),
        ({"not": {"multipleOf": 0.01}}, float("nan")),
        ({"patternProperties": {"^x": {}}}, {5: 1}),
        ({"type": "string"}, 10**5000),
        ({"$ref": "#"}, 1),
        ({"$ref": "https://elsewhere.invalid/schema.json"}, 1),
        ({"$ref": "#/type", "type": "integer"}, 1),
    ],
    ids=["nan", "infinity", "not", "integer key", "huge integer", "endless", "remote", "no schema"],
)
async def test_a_result_that_a_json_schema_cannot_be_applied_to_is_invalid(orc, schema, answer):
    reason = (await orc.execute(type("Sub", (Echo,), {"returns": schema}), answer)).reason
    assert reason.error == "invalid_result" and "cannot be checked" in reason.message


@pytest.mark.parametrize(
    ("items", "unique"),
    [([1, 1.0], False), ([1, True], True), ([{"a": [1]}, {"a": [1.0]}], False), (["1", 1], True)],
)
async def test_unique_items_compares_as_json_does(orc, items, unique):
    sub = type("Sub", (Echo,), {"returns": {"uniqueItems": True}})
    assert (await orc.execute(sub, items)).ok is unique


async def test_unevaluated_properties_matches_a_key_in_linear_time(orc):
    schema = {"allOf": [{"patternProperties": {"^(a+)+$": {}}}], "unevaluatedProperties": False}
    sub = type("Sub", (Echo,), {"returns": schema})
    assert (await orc.execute(sub, {"a" * 60: 1})).ok
    assert "Unevaluated" in (await orc.execute(sub, {"a" * 60 + "b": 1})).reason.message
