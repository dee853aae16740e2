"""Variables that hold data outlive their process, with their types, aliases and cycles."""

import anyio
from hypothesis import strategies as st

from sandbox.embedding import Interface, Session
from tests.fuzz.properties import for_all
from tests.fuzz.strategies import EDITS, INTEGERS, SURROGATES, TEXTS, WIDE_INTEGERS, edited
from tests.processes import SPIN
from tests.recording import Sessions


def written_as(forms, items):
    """Source for a container in one of these forms, with `@` where its items go."""
    listed = st.lists(items, max_size=4).map(lambda each: "".join(f"{item}, " for item in each))
    return st.builds(lambda form, text: form.replace("@", text), st.sampled_from(forms), listed)


def lua_string(data):
    return '"' + "".join(f"\\{byte:03}" for byte in data) + '"'


LUA_KEYS = st.one_of(
    INTEGERS.map(lambda n: f"0x{n % 2**64:x}"),
    (st.binary(max_size=8) | TEXTS.map(str.encode)).map(lua_string),
    st.floats(allow_nan=False, allow_infinity=False).map(float.hex),
    st.sampled_from(["true", "false", "1/0", "json.null", "a", "b", "tool"]),
)
LUA_DECODED = [f"json.decode'{text}'" for text in ("{}", "[null]", '{"a": null, "b": 1}')]
LUA = st.recursive(
    LUA_KEYS | st.sampled_from(["0/0", *LUA_DECODED]),
    lambda inner: written_as(["{@}"], inner | st.builds("[{}] = {}".format, LUA_KEYS, inner)),
    max_leaves=10,
)

PYTHON_KEYS = st.one_of(
    (INTEGERS | WIDE_INTEGERS | TEXTS | SURROGATES | st.binary(max_size=8)).map(ascii),
    st.floats(allow_nan=False).map(lambda number: f"float('{number}')"),
    st.one_of(st.dates(), st.times(), st.datetimes(), st.timedeltas(), st.uuids()).map(repr),
    st.one_of(st.decimals(allow_nan=False), st.fractions(), st.booleans(), st.none()).map(repr),
    st.sampled_from(
        [
            *("range(1, 2**70, 3)", "complex(-0.0, 1)", "frozenset([1, (2,)])", "(1, 'a')"),
            "datetime.datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo('America/New_York'))",
            "datetime.time(1, tzinfo=datetime.timezone(datetime.timedelta(hours=2), 'Here'))",
        ]
    ),
)
PYTHON_MAPS = ["dict([@])", "OrderedDict([@])", "defaultdict(list, [@])", "Counter(dict([@]))"]
PYTHON = st.recursive(
    PYTHON_KEYS | st.sampled_from(["a", "b", "float('nan')", "bytearray(b'x')", "tool"]),
    lambda inner: st.one_of(
        written_as(["[@]", "(@)", "deque([@])", "deque([@], 3)"], inner),
        written_as(["set([@])", "frozenset([@])"], PYTHON_KEYS),
        written_as(PYTHON_MAPS, st.builds("({}, {})".format, PYTHON_KEYS, inner)),
    ),
    max_leaves=10,
)

# `a` and `b` can be anywhere in the values, which makes aliases and cycles.
SET = {
    "lua": "a, b = {{}}, {{}}; c = {}; a[1] = {}; b.k = {}; a[2] = c",
    "python": """\
import datetime
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo
a, b = [], {{}}
c = {}
a.append({})
b['k'] = {}
a.append(c)
""",
}
PROGRAMS = st.one_of(
    st.tuples(st.just(language), st.builds(SET[language].format, values, values, values))
    for language, values in (("lua", LUA), ("python", PYTHON))
)

# These write the variables out in full, and number each container when they first meet it.
DESCRIBE = {
    "lua": """
local seen, count = {[a] = "a", [b] = "b", [json.null] = "null", [tool] = "tool"}, 0
local function describe(v, opened)
  if seen[v] and not opened then return seen[v] end
  if type(v) ~= "table" then return ("%q"):format(v) end
  if not opened then count = count + 1; seen[v] = "#" .. count end
  local keys, parts = {}, {select(2, pcall(json.encode, next(v) == nil and v or v.b == 1 and v))}
  for key in pairs(v) do keys[#keys + 1] = key end
  table.sort(keys, function(x, y) return describe(x) < describe(y) end)
  for _, key in ipairs(keys) do parts[#parts + 1] = describe(key) .. "=" .. describe(v[key]) end
  return "{" .. table.concat(parts, ",") .. "}"
end
return {describe(a, true), describe(b, true), describe(c)}
""",
    "python": """
from collections import deque
def describe(v, seen):
    if isinstance(v, (set, frozenset)):
        return [repr(type(v)), sorted(repr(describe(item, seen)) for item in v)]
    if isinstance(v, tuple):
        return ["tuple", [describe(item, seen) for item in v]]
    if not isinstance(v, (list, dict, deque)):
        return "tool" if v is tool else repr(v)
    for number, earlier in enumerate(seen):
        if earlier is v:
            return number
    seen.append(v)
    items = [describe(item, seen) for item in (v.items() if isinstance(v, dict) else v)]
    settings = [getattr(v, name, None) for name in ("maxlen", "default_factory")]
    return [repr(type(v)), repr(settings), items]
describe((a, b, c), [])
""",
}


class OneTool:
    interface = Interface({"tool": None})


async def described(session, language):
    result = await session.run(DESCRIBE[language], OneTool())
    assert result.error is None and {"a", "b", "c"}.isdisjoint(result.lost)
    return result.value


async def variables_of(language, code):
    session = Session(language)
    try:
        assert (await session.run(code, OneTool())).error is None
        before = await described(session, language)
        assert (await session.run(SPIN[language], OneTool(), timeout=0.001)).error.kind == "timeout"
        assert await described(session, language) == before
        await session.wait_for_snapshot()
        return before, session.variables
    finally:
        await session.close()


@for_all(PROGRAMS, examples=60)
def variables_are_equal_after_a_kill_and_in_a_new_session(program):
    async def check(language, code):
        before, variables = await variables_of(language, code)
        session = Session(language, variables=variables)
        try:
            assert await described(session, language) == before
        finally:
            await session.close()

    anyio.run(check, *program)


@for_all(PROGRAMS, EDITS, examples=30)
def a_damaged_snapshot_costs_at_most_the_variables(program, edits):
    async def check(language, code):
        _, variables = await variables_of(language, code)
        damaged = variables._replace(snapshot=edited(variables.snapshot, edits))
        session = Session(language, variables=damaged)
        try:
            first = await session.run("1", OneTool())
            assert first.value == 1 or "could not be restored" in first.error.message
            assert (await session.run("2", OneTool())).value == 2
        finally:
            await session.close()

    anyio.run(check, *program)


# In these, `X` and `Y` become two of the variables.
STEPS = {
    "lua": [
        *("X = {}", "X = Y", "X = {Y}", "X[#X + 1] = Y", "X[#X + 1] = {}", "X = X[1] or X"),
        *("X[#X] = nil", "X[#X + 1] = {big = ('x'):rep(5000)}", "X = Y[#Y] or {}"),
    ],
    "python": [
        *("X = []", "X = Y", "X = [Y]", "X.append(Y)", "X.append([])", "X = X[0] if X else X"),
        *("del X[-1:]", "X.append([[] for _ in range(100)] * 30)", "del X; X = [Y for _ in 'a']"),
    ],
}
RUNS = st.sampled_from(list(STEPS)).flatmap(
    lambda language: st.tuples(
        st.just(language),
        st.lists(st.tuples(st.sampled_from(STEPS[language]), st.permutations("abc")), max_size=12),
    )
)


@for_all(RUNS, examples=60)
def a_snapshot_is_whole_after_runs_that_each_reach_a_few_variables(runs):
    async def check(language, steps):
        first = "a, b, c = {}, {}, {}" if language == "lua" else "a, b, c = [], [], []"
        async with Sessions(language) as sessions:
            session = sessions.new()
            await session.run(first, OneTool())
            for step, (x, y, _) in steps:
                code = step.replace("X", x).replace("Y", y)
                assert (await session.run(code, OneTool())).error is None
            await session.wait_for_snapshot()
            copy = sessions.new(variables=session.variables)
            assert await described(copy, language) == await described(session, language)

    anyio.run(check, *runs)
