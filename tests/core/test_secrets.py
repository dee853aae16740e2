"""What tools return and raise loses the user's secrets, and those of the URLs that it quotes."""

import time
from urllib.parse import quote, quote_plus

import httpx2 as httpx
import pandas as pd
import pydantic_ai
import pytest
from pydantic import BaseModel

from orchestrator import Agent, Config, ConfigError, Orchestrator, tool
from orchestrator.testing import ScriptedModel, code, tool_call
from sandbox.embedding import without_url_secrets
from tests.agents import agent
from tests.store.helpers import everything_in

KEY = "k3y/é+ x=9Z"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "for url 'https://a.test/v1?key=abc&q=it's'.",
            "for url 'https://a.test/v1?key=***&q=***'.",
        ),
        ("postgresql://me:p@ss@db:5432/x failed", "postgresql://db:5432/x failed"),
        ("with url: /v1/x?key=abc (Caused by y)", "with url: /v1/x?key=*** (Caused by y)"),
        (
            "https://a.test?abc== https://a.test/#token=abc",
            "https://a.test?*** https://a.test/#token=***",
        ),
        ('{"a":"https://a.test/x?k=abc"}', '{"a":"https://a.test/x?k=***"}'),
        ("see https://a.test/@me/docs#errors. Is a/b right? x?y=1", None),
    ],
)
def test_a_url_keeps_only_what_says_where_it_leads(text, expected):
    assert without_url_secrets(text) == (expected or text)


@pytest.mark.parametrize("unit", ["/", "://", "a", "/?", "?a=", "://a:"])
def test_a_long_message_takes_linear_time(unit):
    started = time.thread_time()
    without_url_secrets(unit * 100_000)
    assert time.thread_time() - started < 1


def not_found():
    request = httpx.Request("GET", "https://me:hunter2@a.test/v1/x", params={"api_key": "SEKRET"})
    httpx.Response(404, request=request).raise_for_status()


class Fetcher(Agent):
    """Fetches."""

    async def handle(self, task):
        not_found()


async def test_an_http_error_gives_no_key_to_the_model_or_the_store(store, language):
    inner = pydantic_ai.Agent(ScriptedModel(tool_call("not_found")), tools=[not_found], name="In")
    calls = "print(AgentTool.call(Fetcher, 'go'), AgentTool.call(In, 'go'))\nnot_found()"
    lead = agent("Lead", code(calls), "done", tools=[not_found], agents=[Fetcher, inner])
    async with Orchestrator(Config(language=language), store=store) as orc:
        await orc.execute(lead, "go")
    assert lead.model.requests[-1].last.count("https://a.test/v1/x?api_key=***") == 3
    stored = str(everything_in(store))
    assert "api_key" in stored and "SEKRET" not in stored and "hunter2" not in stored


class Account(BaseModel):
    token: str


async def test_a_secret_is_hidden_in_every_spelling_and_place(store, language):
    def settings():
        spellings = [quote(KEY), quote_plus(KEY), quote(KEY, safe="").replace("%2F", "%2f")]
        spellings.append("".join(f"%{byte:02X}" for byte in KEY.encode()))
        return {KEY: [Account(token=f"a{KEY}b"), KEY.encode(), *spellings], "n": 1}

    def fail():
        raise KeyError("x" * 9_990 + KEY + f" bad {KEY}" * 50)

    lead = agent("Lead", code("fail()"), code("finish(settings())"), tools=[settings, fail])
    async with Orchestrator(Config(language=language), store=store, secrets=["k3y", KEY]) as orc:
        outcome = await orc.execute(lead, "go")
    first, *others = outcome.value["[secret]"]
    assert first == {"token": "a[secret]b"} and {*others} <= {"[secret]", b"[secret]"}
    assert "bad [secret]" in lead.model.requests[-1].last
    assert not any(part in str(everything_in(store)) for part in ("k3y", "=9Z"))


async def test_what_a_hook_returns_is_covered(orc):
    async def hook(call, proceed):
        return KEY

    async with Orchestrator(around_tool_call=hook, secrets=[KEY]) as orc:
        assert (await orc.eval(agent(tools=[not_found]), "not_found()")).value == "[secret]"


async def test_a_dataframe_stays_one():
    table = pd.DataFrame({KEY: [1], "a": [KEY], "b": pd.Categorical([KEY]), "c": [[KEY]]}, [KEY])
    lead = agent(tools=[tool(lambda: table, name="table")], language="python", dataframes=True)
    async with Orchestrator(secrets=[KEY]) as orc:
        got = (await orc.eval(lead, "table()")).unwrap()
    hidden = "[secret]"
    assert got.to_dict("index") == {hidden: {hidden: 1, "a": hidden, "b": hidden, "c": [hidden]}}
    assert table.iloc[0, 1] == KEY


@pytest.mark.parametrize("raised", [None, pydantic_ai.ModelRetry, pydantic_ai.ToolFailed, OSError])
async def test_a_pydantic_ai_agents_tools_are_covered(store, raised):
    def read():
        if raised:
            raise raised(f"no {KEY}")
        return Account(token=KEY)

    model = ScriptedModel(tool_call("read"), lambda request: request.last)
    lead = agent(agents=[pydantic_ai.Agent(model, tools=[read], name="Sub")])
    async with Orchestrator(store=store, secrets=[KEY]) as orc:
        outcome = await orc.eval(lead, "AgentTool.call(Sub, 'go')")
    assert "[secret]" in str(outcome.value) and "k3y" not in str(everything_in(store))


@pytest.mark.parametrize("secrets", ["k3y", ["k3y", None], ["k3y", ""]])
def test_a_bad_list_is_refused_without_being_shown(secrets):
    with pytest.raises(ConfigError, match="secrets must be a list") as raised:
        Orchestrator(secrets=secrets)
    assert "k3y" not in str(raised.value)
