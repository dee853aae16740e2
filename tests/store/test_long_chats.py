"""A resumed chat has its summary and its model's size, and does not pay for them again."""

import anyio

from orchestrator import Orchestrator
from orchestrator.testing import ScriptedModel, code
from tests.agents import REPLACED
from tests.windows import Helper, message, small_model, summarise, text_in


async def test_resuming_at_each_turn_sends_just_what_one_process_would(store):
    texts = [message(number, 9000 if number == 12 else 200) for number in range(20)]
    steady, resumed = small_model(2000), small_model(2000)
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Helper, model=steady)
        expected = [(await chat.call(text)).ok for text in texts]
        chat = await orc.start(Helper, model=resumed)
        for text, ok in zip(texts, expected, strict=True):
            await chat.stop()
            chat = await orc.resume(Helper, chat.id, model=resumed)
            assert (await chat.call(text)).ok == ok == (text != texts[12])
    assert len(resumed.summary_requests) == len(steady.summary_requests) > 1
    assert len(resumed.refused) == 2 and all(text in text_in(chat.messages) for text in texts)
    sent = [[text_in(each.messages) for each in model.requests] for model in (steady, resumed)]
    assert sent[0] == sent[1]


async def test_a_size_is_not_applied_to_another_model(store):
    larger = ScriptedModel("fine", repeat=True, name="larger")
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Helper, model=(small := small_model(2000)))
        assert all([await chat.call(message(number, 400)) for number in range(5)]) and small.refused
        await chat.stop()
        chat = await orc.resume(Helper, chat.id, model=larger)
        assert all([await chat.call(message(number, 400)) for number in range(8)])
    assert not larger.summary_requests and "#0" in text_in(larger.requests[-1].messages)


async def cut_short(store, model, reached, **options):
    """Close an orchestrator in the middle of a turn, and return the conversation's id."""
    async with Orchestrator(store=store) as orc:
        chat = await orc.start(Helper, model=model, **options)
        await chat.cast("Count them.")
        await reached.wait()
    return chat.id


async def test_a_turn_that_resumes_after_a_shutdown_has_its_summary_and_its_task(store):
    async def reply(request):
        if not first.summary_requests:
            return code(f"note = '{message(len(first.requests), 200)}'")
        reached.set()
        return await anyio.sleep_forever()

    first, reached = ScriptedModel(reply, repeat=True, summary=summarise), anyio.Event()
    id = await cut_short(store, first, reached, context_window=2000)
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(Helper, id, model=(second := ScriptedModel("done")))
        assert (await chat.continue_turn()).value == "done"
    sent = text_in(first.requests[-1].messages)
    assert text_in(second.requests[0].messages) == f"{sent}\n({REPLACED})"
    assert second.requests[0].task == "Count them." and not second.summary_requests


async def test_a_last_request_resumes_after_a_shutdown(store):
    async def hang(request):
        reached.set()
        await anyio.sleep_forever()

    first, reached = ScriptedModel(code("n = 1"), hang), anyio.Event()
    id = await cut_short(store, first, reached, max_iterations=1, answer_at_max_iterations=True)
    async with Orchestrator(store=store) as orc:
        chat = await orc.resume(Helper, id, model=(second := ScriptedModel("About 3.")))
        assert (await chat.continue_turn()).value == "About 3."
    assert second.requests[0].tools == [] and text_in(chat.messages).count("no steps left") == 1
