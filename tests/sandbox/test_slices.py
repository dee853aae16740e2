from contextvars import ContextVar

import anyio
import pytest

from sandbox import Sandbox
from sandbox.embedding import in_slices, pause


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def test_other_tasks_run_during_the_pauses_and_the_work_sees_its_own_context():
    name, others_ran = ContextVar("name"), anyio.Event()

    def work():
        while not others_ran.is_set():
            pause()
        return name.get()

    async def other():
        name.set("other")
        await in_slices(others_ran.set)

    name.set("mine")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(other)
        assert await in_slices(work) == "mine"


async def test_a_deadline_stops_the_work_at_a_pause():
    unwound = []

    def work():
        try:
            while True:
                pause()
        finally:
            unwound.append(True)

    with anyio.move_on_after(0.01) as deadline:
        await in_slices(work)
    assert deadline.cancelled_caught and unwound == [True]
    assert await in_slices(sum, [1, 2]) == 3


async def test_the_works_exception_is_raised():
    with pytest.raises(ZeroDivisionError):
        await in_slices(divmod, 1, 0)


async def test_a_result_that_another_task_changes_arrives_as_it_was_returned(language, pick):
    shared = dict.fromkeys(map(str, range(200_000)), 1)

    async def keep_adding():
        while True:
            await anyio.sleep(0)
            shared[str(len(shared))] = 1

    async def rows():
        tasks.start_soon(keep_adding)
        return shared

    box = Sandbox(language, functions={"rows": rows})
    async with box, anyio.create_task_group() as tasks:
        result = await box.run(pick("return rows()", "rows()"))
        tasks.cancel_scope.cancel()
    assert len(result.value) == 200_000 < len(shared)
