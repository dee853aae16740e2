import json
import re
import secrets
import time
import uuid
from datetime import datetime

import anyio
import pydantic_ai
import pytest
from pydantic_ai.models.fallback import FallbackModel

from orchestrator import Agent, Budget, Config, ConfigError, Orchestrator, tool
from orchestrator.events import TextDelta
from orchestrator.testing import Cassette, ScriptedModel, code
from tests.call_counts import counting_calls
from tests.model.test_documents import MP4
from tests.provider import CHAT, MESSAGES, RESPONSES, Failure, Reply, in_order, on, run_code
from tests.streams import events_of, shown


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cassettes" / "run.json"


def define(name="Lead", instructions=None, **fields):
    return Agent.define(name, instructions=instructions or f"You are {name}.", **fields)


async def run(model, subject, task="Go.", **options):
    async with Orchestrator(Config(model=model)) as orc:
        return await orc.execute(subject, task, **options)


async def test_a_tree_is_played_back_with_no_key_and_its_tools_run(provider, path, monkeypatch):
    calls = []

    def stock(item: str) -> int:
        calls.append(item)
        return 40

    snippet = "local n = stock('bolt')\nreturn n, AgentTool.call(Writer, 'Bolts.').value"
    provider.reply = in_order(500, [run_code(snippet)], "They hold.", "We have 40.")
    lead = define(tools=[stock], agents=[define("Writer")])
    recorded = await run(Cassette(path, provider.api.model), lead)
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE"):
        monkeypatch.delenv(f"{name}_API_KEY")
    played = await run(Cassette(path), lead, budget=Budget(max_cost=1))
    assert played.unwrap() == recorded.unwrap() == "We have 40."
    assert (calls, len(provider.requests), played.usage.requests) == (["bolt"] * 2, 4, 3)
    assert (played.usage.tokens, played.usage.cost) == (recorded.usage.tokens, recorded.usage.cost)
    lines = [line.strip() for line in path.read_text().splitlines()]
    assert "\"local n = stock('bolt')\"," in lines


@pytest.mark.parametrize("protocol", ["tools", "text"])
async def test_times_and_ids_may_change_and_replies_get_the_new_ones(
    path, language, pick, protocol
):
    opened, closed = [], []

    def open_ticket() -> str:
        opened.append(str(uuid.uuid4()))
        return f"ticket {opened[-1]} at {datetime.now()}, {time.time()}, {secrets.randbelow(99)}"

    def close(id: str) -> None:
        closed.append(id)

    def closing(request):
        id = re.search(r"ticket ([\w-]+)", request.last)[1]
        return code(f"close('{id}')\nAgentTool.call(Clerk, 'File {id}.')")

    def reply(request):
        if request.task.startswith("File"):
            return "Filed."
        first = code(
            pick(
                "print(open_ticket(), math.random())",
                "import random\nprint(open_ticket(), random.random())",
            )
        )
        return [first, closing, f"Closed {''.join(opened)}."][len(request.messages) // 2]

    def resolved(request):
        return found(request) if callable(found := reply(request)) else found

    config = Config(language=language, protocol=protocol)
    lead = define(tools=[open_ticket, close], agents=[define("Clerk")], config=config)
    assert await run(Cassette(path, ScriptedModel(resolved, repeat=True)), lead)
    played = await run(Cassette(path), lead)
    assert played.unwrap() == f"Closed {opened[1]}."
    assert played.trace.failures() == []
    assert closed == opened


async def test_a_long_lived_sub_agent_is_reached_by_its_new_id(path):
    def reply(request):
        if request.task != "Go.":
            return "Filed."
        if id := re.search(r"agent_[0-9a-f]+", request.last):
            return code(f"finish(AgentTool.call('{id[0]}', 'Again.'):unwrap())")
        return code("return AgentTool.start_link(Clerk, 'File.')")

    lead = define(agents=[define("Clerk")])
    assert (await run(Cassette(path, ScriptedModel(reply, repeat=True)), lead)).unwrap() == "Filed."
    played = await run(Cassette(path), lead)
    assert (played.unwrap(), played.usage.requests) == ("Filed.", 4)


async def test_sub_agents_may_finish_in_another_order(path):
    async def run_in_order(model, order):
        turns, finished = {n: anyio.Event() for n in order}, []
        turns[order[0]].set()

        async def wait(n: int) -> int:
            await turns[n].wait()
            return n * n

        class Worker(Agent):
            """You square numbers."""

            tools = [wait]

            async def check_result(self, result):
                finished.append(result)
                for n in order[len(finished) :][:1]:
                    turns[n].set()

        def arrivals() -> list[str]:
            return finished

        outcome = await run(model, define(agents=[Worker], tools=[arrivals]))
        return outcome.unwrap(), finished, outcome.trace.failures()

    def reply(request):
        is_first = len(request.messages) == 1
        if request.task == "Go.":
            tasks = "{{Worker, '1'}, {Worker, '2'}, {Worker, '3'}}"
            return code(f"AgentTool.parallel({tasks})\nreturn arrivals()") if is_first else "Done."
        words = {"1": "one", "2": "four", "3": "nine"}
        return code(f"return wait({request.task})") if is_first else words[request.task]

    model = Cassette(path, ScriptedModel(reply, repeat=True))
    assert await run_in_order(model, [1, 2, 3]) == ("Done.", ["one", "four", "nine"], [])
    assert await run_in_order(Cassette(path), [3, 1, 2]) == ("Done.", ["nine", "one", "four"], [])


@pytest.mark.parametrize(
    ("recorded", "played"),
    [
        ("2027-01-02T09:15:00.25Z", "2027-03-04T18:00:59Z"),
        ("0.4829173645", "0.91827364"),
        ("ord_5f3a9c1e", "ord_77b0d2aa"),
        ("kQ3x_Lm9-aZt7RwPq", "u8Yc-Ne2bHs_0VdXj"),
    ],
)
async def test_a_task_may_have_another_time_or_id(path, recorded, played):
    echo = ScriptedModel(lambda request: request.task)
    assert await run(Cassette(path, echo), define(), f"File {recorded} now.")
    outcome = await run(Cassette(path), define(), f"File {played} now.")
    assert outcome.unwrap() == f"File {played} now."


@on(CHAT)
async def test_an_attachment_that_the_model_could_not_read_plays_back(provider, path):
    provider.reply = lambda request: request.texts[0]
    task = {"watch": MP4}
    recorded = await run(Cassette(path, CHAT.model), define(), task)
    assert "It was not sent" in recorded.unwrap()
    assert (await run(Cassette(path), define(), task)).unwrap() == recorded.value


async def test_the_work_for_a_request_does_not_grow_with_the_cassette(path):
    async def calls_for(count, model):
        lead = define()
        async with Orchestrator(Config(model=model)) as orc:
            for number in range(count):
                task = f"Review ticket {number} at {time.time():.6f}."
                with counting_calls() as last_run:
                    outcome = await orc.execute(lead, task)
                assert outcome.unwrap() == f"Ticket {number}."
        return last_run.calls

    real = ScriptedModel(lambda request: f"Ticket {request.last.split()[2]}.")
    recording, playing = [], []
    for count in (10, 150):
        recording.append(await calls_for(count, Cassette(path, real)))
        playing.append(await calls_for(count, Cassette(path)))
    assert recording[1] < 1.1 * recording[0]
    assert playing[1] < 1.1 * playing[0]


async def test_a_task_may_quote_a_number_that_has_changed_since_it_was_recorded(path):
    def delegating(request):
        order = re.search(r"\d{5}", request.last)[0]
        return code(f"return AgentTool.call(Packer, 'Pack order {order}.').value")

    async def run_with(model, order):
        tools = [tool(lambda: order, name="new_order")]
        return await run(model, define(tools=tools, agents=[define("Packer")]))

    leading = [code("return new_order()"), delegating, lambda request: request.last]

    def reply(request):
        if request.last.startswith("Pack order"):
            return f"Packed {request.last.split()[2]}"
        step = leading.pop(0)
        return step(request) if callable(step) else step

    await run_with(Cassette(path, ScriptedModel(reply, repeat=True)), 12345)
    assert "Packed 67890" in (await run_with(Cassette(path), 67890)).unwrap()


async def test_equal_requests_get_their_own_replies_in_order(path):
    names = iter(["Ada", "Bo", "Cy"])
    recording = Cassette(path, ScriptedModel(lambda _: next(names)))
    recorded = [(await run(recording, define())).value for _ in range(3)]
    playing = Cassette(path)
    assert [(await run(playing, define())).value for _ in range(6)] == recorded * 2


def shop(status="shipped", instructions="You track orders."):
    def track() -> str:
        if status is None:
            raise RuntimeError("no database")
        return status

    return define(instructions=instructions, tools=[track])


@pytest.mark.parametrize(
    ("subject", "task", "difference"),
    [
        (shop(), "Order 18?", r"-user: Order 17\?\n\+user: Order 18\?"),
        (shop(instructions="You lose orders."), "Order 17?", r"-.*You track.*\n\+.*You lose"),
        (shop("lost"), "Order 17?", r"-result: .*shipped.*\n\+result: .*lost"),
        (shop(None), "Order 17?", r"\+result: .*no database"),
    ],
)
async def test_a_request_that_was_not_recorded_fails_with_the_difference(
    path, subject, task, difference
):
    await run(Cassette(path, ScriptedModel(code("return track()"), "Soon.")), shop(), "Order 17?")
    before = path.read_text()
    reason = (await run(Cassette(path), subject, task)).reason
    assert reason.error == "model_error"
    assert re.search(difference, reason.message), reason.message
    assert path.read_text() == before


async def test_a_sub_agents_difference_reaches_the_root(path):
    def reply(request):
        if request.task == "Write.":
            return "Text."
        return "Done." if request.messages[1:] else code("return AgentTool.call(Sub, 'Write.').ok")

    def lead(text):
        return define(agents=[define("Sub", f"You write.\n\n{text}")])

    assert await run(Cassette(path, ScriptedModel(reply, repeat=True)), lead("Be brief."))
    assert "Be long." in (await run(Cassette(path), lead("Be long."))).reason.message


async def test_ignored_text_is_neither_compared_nor_stored(path):
    ignore = ["shipped|lost"]
    model = ScriptedModel(code("return track()"), "Soon.")
    await run(Cassette(path, model, ignore=ignore), shop())
    assert (await run(Cassette(path, ignore=ignore), shop("lost"))).unwrap() == "Soon."
    assert "shipped" not in path.read_text()


async def test_the_file_has_no_credentials(provider, path):
    provider.reply = in_order("Hello.", Failure(400, body={"error": {"message": "for-loopback?"}}))
    model = Cassette(path, provider.api.model)
    settings = {"extra_headers": {"x-team": "s3cret-header"}}
    assert await run(model, define(), model_settings=settings)
    assert not await run(model, define(), "Other.")
    text = path.read_text()
    assert len(json.loads(text)["recordings"]) == 2
    assert [s for s in ("for-loopback", "s3cret-header", "127.0.0.1") if s in text] == []


@on(CHAT, MESSAGES)
async def test_a_chat_that_overflows_and_is_summarised_plays_back(provider, path):
    def reply(request):
        if len("".join(request.texts)) > 12_000:
            error = {"type": "invalid_request_error", "code": "context_length_exceeded"}
            return Failure(400, body={"error": error | {"message": "prompt is too long"}})
        return "A summary." if "You summarise" in request.instructions else "Noted."

    async def chat_with(model):
        async with Orchestrator(Config(model=model)) as orc:
            chat = await orc.start(define())
            outcomes = [await chat.call(f"Part {n}. " + "It is missing. " * 200) for n in range(8)]
        return [(each.unwrap(), each.usage.requests) for each in outcomes]

    provider.reply = reply
    recorded = await chat_with(Cassette(path, provider.api.model))
    assert max(requests for _, requests in recorded) > 1
    assert await chat_with(Cassette(path)) == recorded


@on(CHAT)
async def test_a_fallback_is_recorded_as_the_reply_that_was_taken(provider, path):
    provider.reply = lambda _: 401
    model = FallbackModel(CHAT.model, ScriptedModel("From the second."))
    assert await run(Cassette(path, model), define())
    assert (await run(Cassette(path), define())).unwrap() == "From the second."


@on(RESPONSES)
async def test_a_reply_from_the_background_is_recorded_once(provider, path):
    background = {"background": True}
    provider.reply = in_order(
        Reply(finish="queued", fields=background), Reply("Hi.", fields=background)
    )
    settings = {"openai_background": True}
    assert await run(Cassette(path, RESPONSES.model), define(), model_settings=settings)
    played = await run(Cassette(path), define())
    assert (played.unwrap(), played.usage.requests, len(provider.polls)) == ("Hi.", 1, 1)


async def test_a_request_that_was_cancelled_waits_to_be_cancelled_again(path):
    model = ScriptedModel(lambda _: anyio.sleep_forever())
    for cassette in (lambda: Cassette(path, model), lambda: Cassette(path)):
        outcome = await run(cassette(), define(), budget=Budget(timeout=1))
        assert outcome.reason.error == "timeout"


async def test_a_stream_and_a_pydantic_ai_agent_play_back(path):
    def reply(request):
        if request.task == "Write.":
            return "Text."
        return (
            request.last
            if request.messages[1:]
            else code("return AgentTool.call(Sub, 'Write.').value")
        )

    lead = define(agents=[pydantic_ai.Agent(name="Sub", instructions="You write.")])
    recorded = await run(Cassette(path, ScriptedModel(reply, repeat=True)), lead)
    async with Orchestrator(Config(model=Cassette(path))) as orc:
        events, played = await events_of(orc.stream(lead, "Go."))
    assert "Text." in recorded.unwrap()
    assert shown(events, TextDelta) == ["Text.", recorded.value] == ["Text.", played.value]


async def test_recording_again_replaces_the_file_only_once_there_is_a_reply(path):
    await run(Cassette(path, ScriptedModel("Old.")), define())
    assert not await run(Cassette(path, ScriptedModel(RuntimeError("down"))), define())
    assert (await run(Cassette(path), define())).value == "Old."
    await run(Cassette(path, ScriptedModel("New.")), define())
    assert "Old." not in path.read_text()


@pytest.mark.parametrize(
    "text", ["", "[]", '{"cassette": 2}', '{"cassette": 1, "recordings": [1]}']
)
def test_a_file_that_is_no_cassette_is_refused(tmp_path, text):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(ConfigError, match="cannot be read as a cassette"):
        Cassette(path)


def test_mistakes_are_named(path):
    with pytest.raises(ConfigError, match=r"no cassette at .* give the cassette a model"):
        Cassette(path)
    with pytest.raises(ConfigError, match="path of its file first"):
        Cassette(ScriptedModel())
    with pytest.raises(ConfigError, match="cannot be used"):
        Cassette(path, "openai:gpt-4o-mini")
    with pytest.raises(ConfigError, match="regular expressions"):
        Cassette(path, ScriptedModel(), ignore=["("])
