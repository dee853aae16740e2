"""A guest that is given a run's readings and answers does exactly what the first guest did.

Most tests play the host's part themselves, so that they see every byte that a guest sends. The two
guests come from two fork servers, which have different addresses and Lua hash seeds.
"""

import subprocess
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

import msgspec
import pytest
from msgspec import Raw

from sandbox import Sandbox
from sandbox._host.process import library_files
from sandbox._host.process.fork_server import Allowance, ForkServer
from sandbox._wire import bounds
from sandbox._wire import messages as m
from sandbox._wire.forking import GuestConfig
from sandbox._wire.packing import pack

INTERFACE = m.Interface(dict.fromkeys(["note", "first", "second", "third"]))


def decode(frame):
    fields = msgspec.msgpack.decode(frame, ext_hook=lambda code, data: bytes(data))
    return msgspec.convert(fields, m.ToHost, builtin_types=[bytes])


class Ran(NamedTuple):
    calls: list[bytes]
    readings: list[bytes | None]
    done: m.Done | m.SetupDone | None

    @property
    def tape(self):
        return b"".join(self.readings)

    @property
    def value(self):
        assert self.done.failure is None
        return self.done.value


class Guest:
    def __init__(self, connection):
        self._socket = connection.socket
        self._socket.settimeout(30)
        self._file = self._socket.makefile("rb")
        ready = decode(self._frame())
        connection.pid, self._libraries = ready.pid, ready.libraries
        self.send(m.Open(INTERFACE))

    def close(self):
        self._file.close()

    def send(self, message):
        self._socket.sendall(m.frame(message))

    def _frame(self):
        header = self._file.read(m.LENGTH.size)
        return header and self._file.read(m.LENGTH.unpack(header)[0])

    def ask(self, message):
        self.send(message)
        return decode(self._frame())

    async def run(self, code, tape=b"", reseed=False, answer=lambda: None):
        self.send(m.RunCode(code.encode(), Raw(pack([])), 1, 16, tape=tape, reseed=reseed))
        return await self._serve(answer)

    async def set_up(self, code, tape=b""):
        self.send(m.Open(INTERFACE, setup=code.encode(), tape=tape))
        return await self._serve(None)

    async def _serve(self, answer):
        calls, readings, started, answered = [], [], 0, 0
        while frame := self._frame():
            match message := decode(frame):
                case m.Readings(data):
                    readings.append(data)
                case m.Start():
                    calls.append(frame)
                    started += 1
                case m.Wait():
                    calls.append(frame)
                    if answered < started:
                        answered += 1
                        self.send(m.Return(Raw(pack(answered)), answered))
                    else:
                        self.send(m.TimeUp())
                case m.Call():
                    calls.append(frame)
                    self.send(m.Return(Raw(pack(answer()))))
                case m.ReadFile():
                    self._socket.sendall(await library_files.reply_for(message, self._libraries))
                case m.Done() | m.SetupDone():
                    return Ran(calls, readings, message)
        return Ran(calls, readings, None)


@pytest.fixture(scope="module")
def servers():
    started = {}
    yield started
    for server in started.values():
        server.stop()


@pytest.fixture
def guests(servers):
    """Returns one guest from each of two fork servers."""

    def fork(language, **options):
        config = GuestConfig(language, **options)
        for index in range(2):
            if (config, index) not in servers:
                servers[config, index] = ForkServer(config)
            connection = servers[config, index].take(Allowance(0))
            stack.callback(connection.close)
            stack.callback((guest := Guest(connection)).close)
            yield guest

    with ExitStack() as stack:
        yield fork


async def replayed(pair, code):
    live, replay = pair
    first = await live.run(code, reseed=True)
    assert first.done.failure is None
    second = await replay.run(code, first.tape, reseed=True)
    assert (second.calls, second.readings, second.value) == (first.calls, [], first.value)
    return first


PYTHON = [
    "[f() for name in ('time', 'monotonic', 'perf_counter', 'process_time', 'thread_time')"
    " for f in (getattr(time, name), getattr(time, name + '_ns'))]",
    "[time.clock_gettime(time.CLOCK_REALTIME), time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)]",
    "[datetime.datetime.now(), datetime.datetime.now(datetime.UTC), datetime.datetime.utcnow()]",
    "[datetime.datetime.today(), datetime.date.today()]",
    "[random.random(), random.Random().random(), random.SystemRandom().random()]",
    "[random.seed(), random.random()]",
    "[secrets.token_hex(), uuid.uuid4(), uuid.uuid1(), os.urandom(5), os.getpid()]",
    "next(tempfile._get_candidate_names())",
    "list({*map(str, range(50)), None, b'a', datetime.date(2020, 1, 1)})",
    "list({(n, None) for n in range(50)})",
    "list({note, first, second, third})",
]


@pytest.mark.parametrize("expression", PYTHON)
async def test_python_repeats_itself(guests, expression):
    imports = "import datetime, os, random, secrets, tempfile, time, uuid"
    await replayed(guests("python"), f"{imports}\nnote({expression})")


async def test_loops_that_read_clocks_repeat_every_reading_in_its_place(guests):
    code = """import os, time
sources = time.time, time.monotonic_ns, time.perf_counter, os.getpid, lambda: note(len(seen))
seen = []
for count in (1, 2, 3, 1500):
    for read in sources:
        seen += [read() for _ in range(count if read in sources[:3] else 1)]
seen"""
    await replayed(guests("python"), code)


async def test_a_clock_still_works_after_it_has_met_the_recursion_limit(python):
    code = """import time
def descend(): time.time(); time.monotonic(); descend()
try: descend()
except RecursionError: stopped = True
[stopped, time.time() > 0, time.monotonic() > 0]"""
    assert (await python.run(code)).value == [True] * 3


async def test_the_present_is_the_tapes_wherever_it_is_a_default(guests):
    live, replay = guests("python")
    tape = (await live.run("import time\ntime.time()")).tape
    code = """import datetime, time
[time.ctime(), time.asctime(), time.strftime("%Y"), time.gmtime().tm_year, time.localtime().tm_year,
 datetime.date.today().year]"""
    epoch = "Thu Jan  1 00:00:00 1970"
    ran = await replay.run(code, (tape[:1] + bytes(8)) * 6)
    assert ran.value == [epoch, epoch, "1970", 1970, 1970, 1970]


async def test_concurrent_python_repeats_itself(guests):
    code = """import asyncio, random, time
from concurrent import futures
async def task(n):
    await asyncio.sleep(random.random() / 100)
    return await note(n, time.time())
async def main():
    done, _ = await asyncio.wait([asyncio.create_task(task(n)) for n in range(12)])
    note([each.result() for each in done])
    note([await each for each in asyncio.as_completed([task(n) for n in range(12)])])
asyncio.run(main())
with futures.ThreadPoolExecutor(4) as pool:
    submitted = [pool.submit(note, n) for n in range(12)]
    note([each.result() for each in futures.wait(submitted).done])
    note([each.result() for each in futures.as_completed(submitted)])"""
    await replayed(guests("python"), code)


async def test_numpy_and_pandas_repeat_themselves(guests):
    pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    code = """import numpy as np, pandas as pd
note(np.random.rand(), np.random.default_rng().random(), np.random.RandomState().rand())
note(pd.Timestamp.now(), pd.Timestamp.now("UTC"), pd.Timestamp("now"), pd.Timestamp.today())
frame = pd.DataFrame({"a": range(100)}).sample(5)
np.random.seed(1)"""
    live, replay = guests("python", imports=("numpy", "pandas", "pyarrow"), dataframes=True)
    await replayed((live, replay), code)
    drawn = "frame.a.tolist()"
    assert (await replay.run(drawn)).value == (await live.run(drawn)).value
    seeded = await replay.run("np.random.rand()", reseed=True)
    assert seeded.value == pytest.approx(0.417022)


async def test_the_replaced_functions_behave_as_native_ones(python):
    result = await python.run("""import copy, datetime, pickle, time
class Timer:
    clock = time.monotonic
class Moment(datetime.datetime):
    pass
[Timer().clock() > 0, copy.deepcopy(time.time) is time.time, repr(time.time),
 pickle.loads(pickle.dumps(time.time)) is time.time, type(Moment.now()) is Moment,
 abs(datetime.datetime.now().timestamp() - time.time()) < 1]""")
    assert result.value == [True, True, "<built-in function time>", True, True, True]
    assert "non-negative" in (await python.run("time.sleep(-1)")).error.message


async def test_none_is_still_found_in_the_tables_that_were_made_at_startup():
    async with Sandbox("python", allow_imports=["ctypes"]) as box:
        assert (await box.run("import ctypes\nctypes.POINTER(None) is ctypes.c_void_p")).value


LUA_MAP = "local t = {} for i = 1, %d do t['key' .. i] = i end "
LUA_KEYS = "local keys = {} for k in %s do keys[#keys + 1] = k end note(keys)"
LUA = [
    "note(os.time(), os.clock(), os.date(), math.random(0))",
    "math.randomseed() note(math.random(0))",
    *(LUA_MAP % size + LUA_KEYS % way for size in (5, 20, 200) for way in ("pairs(t)", "next, t")),
    LUA_MAP % 50 + "t[1], t[2.5], t[false] = 1, 2, 3 note(t, json.encode(t))",
    LUA_MAP % 99 + "for i = 1, 300 do local k = next(t) note(k) t[k], t['new' .. i] = nil, i end",
    "local t = {} for i = 1, 50 do t[{id = i}] = true end for k in pairs(t) do note(k.id) end",
    "local t = {[note] = 1, [first] = 1, [second] = 1, [third] = 1}" + LUA_KEYS % "pairs(t)",
    # The first pivot is the smallest item, after which Lua's own sort chooses by the clock.
    """local t = {} for i = 1, 2000 do t[i] = {id = i, rank = 1 + i % 3} end
    t[1].rank, t[1000].rank, t[2000].rank = 0, 0, 0
    table.sort(t, function(a, b) return a.rank < b.rank end) note(t)""",
]


@pytest.mark.parametrize("code", LUA, ids=range(len(LUA)))
async def test_lua_repeats_itself(guests, code):
    await replayed(guests("lua"), code)


async def test_lua_goes_through_a_list_first_and_then_the_other_keys_in_order(lua):
    result = await lua.run("""
        local t, keys = {"x", "y", b = 1, a = 1, [true] = 1, [0] = 1, [7] = 1, [-2.5] = 1}, {}
        for key in pairs(t) do keys[#keys + 1] = key end
        return keys""")
    assert result.value == [1, 2, 7, -2.5, 0, "a", "b", True]


async def test_a_lua_traversal_meets_each_key_once_whatever_else_is_done_to_the_table(lua):
    result = await lua.run("""
        math.randomseed(1)
        local random, objects = math.random, {}
        for i = 1, 300 do objects[i] = {} end
        local function traverse(t, expected, depth)
          local waiting, present = {}, {}
          for i = 1, 300 do
            for _, key in ipairs {i, "k" .. i, objects[i]} do
              waiting[key] = expected[key]
              present[#present + 1] = expected[key] and key
            end
          end
          for key, value in random(2) == 1 and pairs(t) or next, t do
            assert(waiting[key] and value == expected[key], "a key came twice or was cleared")
            waiting[key] = nil
            local action, other = random(12), present[random(#present)]
            if action <= 3 then t[key], expected[key] = nil, nil
            elseif action == 4 then t[other], expected[other], waiting[other] = nil, nil, nil
            elseif action == 5 and t[other] then t[other], expected[other] = -1, -1 end
            if random(3) == 1 then next(t) end
            if depth == 0 and random(60) == 1 then traverse(t, expected, 1) end
          end
          for _, key in ipairs(present) do
            assert(not (waiting[key] and expected[key]), "a key was missed")
          end
        end
        for round = 1, 60 do
          local t, expected, size, kinds = {}, {}, ({6, 30, 300})[random(3)], random(3)
          for i = 1, random(0, 1) * size do t[i], expected[i] = i, i end
          for _ = 1, 4 do
            for _ = 1, random(size) do
              local n = random(size)
              local key = ({n, "k" .. n, objects[n]})[random(kinds)]
              t[key], expected[key] = n, n
              if random(20) == 1 then
                key = next(t)
                t[key], expected[key] = nil, nil
              end
            end
            traverse(t, expected, 0)
          end
        end""")
    assert result.error is None


@pytest.mark.parametrize(
    "loop",
    [
        "while next(t) do t[next(t)] = nil end",
        "for k in pairs(t) do t[k] = nil if next(t) == nil then break end end",
        "for _ = 1, 20000 do for k in pairs(t) do t[k] = nil break end end",
        "for i = 1, 20000 do t['new' .. i] = 1 assert(next(t)) end t = {}",
        "for i = 1, 40000 do t[next(t)] = nil if i <= 20000 then t['a' .. i] = 1 end end",
    ],
)
async def test_draining_a_lua_table_is_quick(lua, loop):
    timed = f"local start = os.clock() {loop} return os.clock() - start, next(t) == nil"
    seconds, is_empty = (await lua.run(LUA_MAP % 20_000 + timed)).value
    assert is_empty
    assert seconds < 1


async def test_lua_sorts_long_lists(lua):
    items = [n * 7919 % 1009 for n in range(1003)]
    code = "table.sort(items, function(a, b) return a > b end) return items"
    assert (await lua.run(code, inputs={"items": items})).value == sorted(items, reverse=True)


RANDOM = {"lua": "math.random()", "python": "__import__('random').random()"}
SEED = {"lua": "math.randomseed(7)", "python": "__import__('random').seed(7)"}
CLOCK = {"lua": "os.clock()", "python": "__import__('time').process_time()"}
WALL = {"lua": "os.time()", "python": "__import__('time').time()"}


async def test_two_guests_part_ways_when_they_are_reseeded(guests, language):
    pair = list(guests(language))
    await replayed(pair, RANDOM[language])
    assert len({(await guest.run(RANDOM[language])).value for guest in pair}) == 1
    assert len({(await guest.run(RANDOM[language], reseed=True)).value for guest in pair}) == 2


async def test_a_snippets_own_seed_is_kept(guests, language):
    first, second = guests(language)
    await first.run(SEED[language])
    await second.run(SEED[language])
    reseeded = await first.run(RANDOM[language], reseed=True)
    assert reseeded.value == (await second.run(RANDOM[language])).value


async def test_a_setup_is_replayed(guests, language):
    live, replay = guests(language)
    code = f"drawn = {RANDOM[language]} + {CLOCK[language]}"
    assert (await replay.set_up(code, (await live.set_up(code)).tape)).readings == []
    assert (await replay.run("drawn")).value == (await live.run("drawn")).value


async def test_a_run_that_reads_nothing_sends_no_readings(guests, language):
    assert (await next(guests(language)).run("note(1)")).readings == []


async def test_a_guest_goes_on_live_when_its_tape_is_used_up(guests, language):
    live, replay = guests(language)
    code = f"note({CLOCK[language]})\n" * 3
    first = await live.run(code)
    second = await replay.run(code, first.readings[0])
    assert second.calls[0] == first.calls[0]
    assert len(second.readings) == 2


async def test_a_replay_that_reads_something_else_ends_before_its_next_call(guests, language):
    live, replay = guests(language)
    tape = (await live.run(WALL[language])).tape
    assert await replay.run(f"note({CLOCK[language]})", tape) == ([], [None], None)


async def test_a_replay_that_leaves_readings_unplayed_says_so(guests, language):
    live, replay = guests(language)
    assert (await replay.run("1", (await live.run(WALL[language])).tape)).readings == [None]


async def test_a_busy_wait_does_not_fill_the_tape(guests):
    guest = next(guests("python"))
    code = "import time\nfor _ in range(4):\n  for _ in range(50_000): time.time()\n  note()"
    *recorded, last = (await guest.run(code)).readings
    assert last is None
    assert sum(map(len, recorded)) <= bounds.TAPE_SIZE
    assert (await guest.run("time.time()")).tape


async def test_a_replay_does_not_sleep_and_its_clock_goes_on_from_the_tape(guests):
    live, replay = guests("python")
    code = "import time\nstart = time.monotonic()\ntime.sleep(%s)"
    tape = (await live.run(code % 0.05)).tape
    time.sleep(0.5)
    assert (await replay.run(code % 3600, tape)).readings == []
    assert 0.05 <= (await replay.run("time.perf_counter() - start")).value < 0.5


@pytest.mark.parametrize("skipped", [0.5, 3600])
async def test_a_pause_is_taken_off_the_monotonic_clock_only(guests, skipped):
    guest = next(guests("python"))

    def pause():
        time.sleep(0.5)
        guest.send(m.SkipTime(skipped))

    code = """import time
start = time.monotonic(), time.time()
note()
time.monotonic() - start[0], time.time() - start[1]"""
    monotonic, wall = (await guest.run(code, answer=pause)).value
    assert 0 <= monotonic < 0.4 < wall


CLOSURE = {
    "lua": """local t, seen = {}, os.clock() .. math.random(0)
for i = 1, 50 do t["key" .. i] = i end
for key in pairs(t) do seen = seen .. key end
function recall() return seen end""",
    "python": """import datetime, random, uuid
def remember(seen):
    return lambda: seen
recall = remember(str([datetime.datetime.now(), random.random(), uuid.uuid4(), {*"abc", None}]))""",
}
RESTORE = """import sys
from sandbox import Sandbox
with Sandbox(sys.argv[1], state=sys.stdin.buffer.read()) as box:
    print(box.run_sync("recall()").value)"""


async def test_a_closure_holds_the_same_values_in_another_process(box, language):
    await box.run(CLOSURE[language])
    state = await box.dump()
    printed = subprocess.check_output([sys.executable, "-c", RESTORE, language], input=state)
    assert printed.decode().strip() == (await box.run("recall()")).value
