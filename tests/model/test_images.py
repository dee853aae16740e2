"""A model sees images as images, and no image makes the rest of a chat fail."""

import pytest
from pydantic_ai.messages import BinaryContent

import orchestrator
from orchestrator import Agent, Config, Orchestrator, delegation
from orchestrator.testing import code
from tests.agents import agent
from tests.images import MB, data_of, png
from tests.provider import CHAT, MESSAGES, Call, in_order, on, run_code


def shot(number: int = 0) -> BinaryContent:
    return BinaryContent(png(number), media_type="image/png")


class Lead(Agent):
    """You look."""

    tools = [png, shot]


def seen(request):
    return [data for _, data in request.images]


def told(request):
    return "\n".join([*request.results, *request.texts])


@pytest.mark.parametrize("protocol", ["tools", "text"])
def test_a_model_sees_what_a_snippet_showed_and_the_images_in_its_value(provider, protocol):
    snippet = "show(png(1)) return {shot(2), {file = png(3), n = 7}}"
    first = [run_code(snippet)] if protocol == "tools" else f"```lua\n{snippet}\n```"
    provider.reply = in_order(first, "done")
    outcome = orchestrator.run(Lead, "go", protocol=protocol)
    images = [png(1), png(2), png(3)]
    assert (outcome.value, data_of(outcome), len(provider.requests)) == ("done", images, 2)
    assert provider.requests[1].images == [("image/png", data) for data in images]
    assert "<image/png, 100 bytes>" in told(provider.requests[1])
    assert "iVBOR" not in told(provider.requests[1])


def test_each_of_two_calls_in_a_reply_has_its_images_also_after_an_error(provider):
    calls = [run_code("show(png(1)) error('late')"), run_code("return png(2)")]
    provider.reply = in_order(calls, "done")
    assert orchestrator.run(Lead, "go").value == "done"
    assert seen(provider.requests[1]) == [png(1), png(2)]


def test_a_model_sees_the_images_of_a_contract_that_it_called_as_a_tool(provider):
    class Camera(Agent):
        """Takes photos."""

        @delegation
        def snap(self):
            """Take one."""
            return "go"

        async def handle(self, task):
            return shot(1)

    class Painter(Agent):
        """Paints."""

        tools = [png]
        config = Config(model=agent("Painter", code("show(png(2))"), "painted").model)

        @delegation
        def paint(self):
            """Paint one."""
            return "go"

    class Asker(Agent):
        """You ask."""

        agents = [Camera, Painter]

    provider.reply = in_order([Call("Camera_snap", "{}"), Call("Painter_paint", "{}")], "done")
    assert orchestrator.run(Asker, "go", language=None).value == "done"
    assert seen(provider.requests[1]) == [png(1), png(2)]
    assert "iVBOR" not in told(provider.requests[1])


@on(CHAT)
def test_without_vision_the_user_gets_the_images_and_the_model_gets_no_base64(provider):
    provider.reply = in_order([run_code("show(png(1)) return shot(2)")], "done")
    outcome = orchestrator.run(Lead, "go", vision=False)
    assert (data_of(outcome), seen(provider.requests[1])) == ([png(1), png(2)], [])
    assert "You cannot see them" in told(provider.requests[1])
    assert "iVBOR" not in told(provider.requests[1])


@on(MESSAGES)
@pytest.mark.parametrize(("size", "each_turn", "turns"), [(100, 7, 8), (3 * MB, 1, 6)])
async def test_old_images_make_room_for_new_ones(provider, size, each_turn, turns):
    async with Orchestrator() as orc:
        chat = await orc.start(Lead)
        for first in range(0, each_turn * turns, each_turn):
            loop = f"for n = {first}, {first + each_turn - 1} do show(png(n, {size})) end"
            provider.reply = in_order([run_code(loop)], "done")
            assert (await chat.call("go")).value == "done"
            images = seen(provider.requests[-1])
            assert images[-each_turn:] == [png(first + n, size) for n in range(each_turn)]
            assert len(images) <= 20 and sum(map(len, images)) <= 12 * MB
    assert "removed to make room" in told(provider.requests[-1])


@on(MESSAGES)
def test_an_image_that_is_too_large_for_providers_goes_only_to_the_user(provider):
    provider.reply = in_order([run_code(f"show(png(1, {4 * MB})) show(png(2))")], "done")
    assert data_of(orchestrator.run(Lead, "go")) == [png(1, 4 * MB), png(2)]
    assert seen(provider.requests[1]) == [png(2)]
    assert "You cannot see 1 of the images" in told(provider.requests[1])


def refusing(data, status, *replies):
    usual = in_order(*replies)
    return lambda request: status if data in seen(request) else usual(request)


@pytest.mark.parametrize("status", [400, 413])
async def test_an_image_that_the_provider_refuses_is_removed_and_the_chat_goes_on(provider, status):
    replies = [run_code("show(png(1))")], "first", [run_code("show(png(2))")], "second"
    provider.reply = refusing(png(1), status, *replies)
    async with Orchestrator() as orc:
        chat = await orc.start(Lead)
        outcomes = [await chat.call(["Look.", shot(9)]), await chat.call("Again.")]
    assert [(o.value, data_of(o)) for o in outcomes] == [("first", [png(1)]), ("second", [png(2)])]
    later = [seen(request) for request in provider.requests[2:]]
    assert later == [[png(9)], [png(9)], [png(9), png(2)]]
    assert "provider refused" in told(provider.requests[2])


@on(CHAT)
async def test_a_refused_image_in_a_task_fails_only_its_own_turn(provider):
    provider.reply = refusing(png(1), 400, "fine")
    async with Orchestrator() as orc:
        chat = await orc.start(Lead)
        assert (await chat.call(["Look.", shot(1)])).reason.error == "model_error"
        assert (await chat.call("Never mind.")).value == "fine"


@on(CHAT)
@pytest.mark.parametrize("failures", [[400, 400], [401]])
async def test_a_failure_with_another_cause_costs_no_image(provider, failures):
    provider.reply = in_order([run_code("show(png(1))")], *failures, "fine")
    async with Orchestrator() as orc:
        chat = await orc.start(Lead)
        assert (await chat.call("go")).reason.error == "model_error"
        assert (await chat.call("again")).value == "fine"
    assert seen(provider.requests[-1]) == [png(1)]


@on(MESSAGES)
async def test_a_resumed_chat_has_the_images_that_it_had_kept(provider, store):
    loops = [[run_code(f"for n = {n}, {n + 7} do show(png(n)) end")] for n in (0, 8, 16, 24, 32)]
    provider.reply = in_order(*loops[:3], "done", "resumed", *loops[3:], "done")
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Lead)
        await chat.call("go")
        await chat.stop()
        chat = await orc.resume(Lead, chat.id)
        assert (await chat.call("again")).value == "resumed"
        await chat.call("more")
    before, after, *_, last = map(seen, provider.requests[3:])
    assert before == after == [png(n) for n in range(14, 24)]
    assert last == [png(n) for n in range(30, 40)]


def test_the_prompt_describes_show_unless_a_tool_has_that_name():
    def show(text: str):
        """Put text on the wall."""
        return f"{text} is on the wall"

    usual, own = (agent("A", code("finish(show('x'))"), "done", tools=t) for t in ([], [show]))
    assert orchestrator.run(own, "go").value == "x is on the wall"
    orchestrator.run(usual, "go")
    assert "`show(x)`" in usual.model.requests[0].instructions
    assert "`show(x)`" not in own.model.requests[0].instructions
