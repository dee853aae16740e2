import datetime
import threading
from functools import partial

import anyio
import pytest
from pydantic import BaseModel

from sandbox import Limits, Sandbox
from tests.processes import both_backends


class Order(BaseModel):
    id: int
    tags: dict[str, str] = {}


class OutOfStock(LookupError):
    pass


def find(id: int, verbose: bool = False):
    return [id, verbose]


def fail():
    raise OutOfStock("no bolts")


def save(order: Order):
    return repr(order)


def count(entries: dict[str, int]):
    return entries


def merge(record: dict, flush: bool = False):
    return [record, flush]


async def weekday(day: datetime.date, *offsets: int, **flags: bool):
    return [day.weekday(), offsets, flags]


FUNCTIONS = {
    "Orders": {"find": find, "save": save},
    "fail": fail,
    "count": count,
    "merge": merge,
    "weekday": weekday,
    "echo": lambda value: value,
    "nothing": lambda: "called",
    "first_order": partial(find, 1),
    "length": len,
    "opaque": object,
}


@pytest.fixture
async def box(language):
    async with Sandbox(language, functions=FUNCTIONS) as box:
        yield box


@pytest.mark.parametrize("language", ["lua"])
@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("Orders.find(7)", [7, False]),
        ("Orders:find(7)", [7, False]),
        ("Orders.find(14 / 2, nil)", [7, False]),
        ("Orders.find{id = 7, verbose = true}", [7, True]),
        ("Orders.save{id = 7, tags = {}}", "Order(id=7, tags={})"),
        ("count{entries = 1}", {"entries": 1}),
        ("count{}", {}),
        ("merge{a = 1}", [{"a": 1}, False]),
        ("merge{record = {}, flush = true}", [{}, True]),
        ("echo{a = 1}", {"a": 1}),
        ("echo{value = 1}", 1),
        ("echo{}", []),
        ("echo(nil)", None),
        ("nothing{}", "called"),
        ("first_order()", [1, False]),
        ("length('abc')", 3),
        ("(('a'):gsub('a', function() return nothing() end))", "called"),
        ("coroutine.wrap(function() coroutine.yield(nothing()) end)()", "called"),
    ],
)
async def test_lua_calls_as_lua_programmers_write_them(box, code, value):
    result = await box.run(code)
    assert (result.value, result.error) == (value, None)


@pytest.mark.parametrize("language", ["python"])
async def test_arguments_arrive_as_their_declared_types(box):
    result = await box.run("weekday('2024-03-04', 1, 2.0, loud=True)")
    assert result.value == [0, [1, 2], {"loud": True}]


async def test_a_bad_call_names_the_argument_and_shows_the_signature(box):
    for call in ("Orders.find('seven')", "Orders.find()"):
        message = (await box.run(call)).error.message
        assert "id" in message.partition("Call it as")[0]
        assert message.endswith("Orders.find(id: int, verbose: bool = False)")


async def test_an_exception_can_be_caught_and_shows_only_its_type_and_message(box, pick):
    caught = await box.run(
        pick(
            "return (select(2, pcall(fail)))",
            "try: fail()\nexcept LookupError as e: text = f'{type(e).__name__}: {e}'\ntext",
        )
    )
    assert caught.value == "OutOfStock: no bolts"
    assert str((await box.run("\nfail()")).error) == "line 2: OutOfStock: no bolts"


@pytest.mark.parametrize("key", ["bolts", "it's", 7, ("a", 1)])
async def test_a_key_error_has_its_key_quoted_once(language, key):
    async with Sandbox(language, functions={"look": lambda: {}[key]}) as box:
        assert (await box.run("look()")).error.message == f"KeyError: {key!r}"
        if language == "python":
            code = "try: look()\nexcept KeyError as e: seen = repr(e), str(e), repr(e.args)\nseen"
            assert (await box.run(code)).value == [repr(KeyError(key)), repr(key), repr((key,))]


async def test_what_is_not_plain_data_is_refused_by_its_type_in_both_directions(box, pick):
    assert "type object is not plain data" in (await box.run("opaque()")).error.message
    argument = await box.run(pick("echo(function() end)", "echo(lambda: 1)"))
    assert "function is not plain data" in argument.error.message


@both_backends
async def test_the_deadline_cancels_an_async_function(language):
    cancelled = []

    async def wait():
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.append(True)

    async with Sandbox(language, functions={"wait": wait}, limits=Limits(timeout=0.2)) as box:
        assert (await box.run("wait()")).error.kind == "timeout"
        assert cancelled == [True]


@both_backends
async def test_the_deadline_abandons_a_sync_function_in_a_daemon_thread(language):
    release, threads = threading.Event(), []

    def wait():
        threads.append(threading.current_thread())
        release.wait()

    async with Sandbox(language, functions={"wait": wait}, limits=Limits(timeout=0.2)) as box:
        assert (await box.run("wait()")).error.kind == "timeout"
        assert threads[0].daemon and threads[0].is_alive()
        release.set()
        assert (await box.run("1 + 1")).value == 2


async def test_more_functions_than_the_socket_takes_at_once_can_be_declared(language):
    functions = {f"a_function_with_quite_a_long_name_{n}": lambda: 7 for n in range(10_000)}
    async with Sandbox(language, functions=functions) as box:
        assert (await box.run("a_function_with_quite_a_long_name_9999()", timeout=20)).value == 7
