"""Input schemas as zod, pydantic, Go's libraries and OpenAPI converters write them."""

from random import Random

import pytest

from orchestrator import Orchestrator
from tests.mcp.scripted_server import record

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
POINT = record({"x": INTEGER}, required=["x"])
CLOSED = {"additionalProperties": False}


def ref(pointer):
    return {"$ref": pointer}


def needs(name, **keywords):
    return record({name: INTEGER}, required=[name], **keywords)


# Each case has a schema, how the prompt shows it, and arguments that must reach the server.
CASES = {
    "a reference to another property": (
        record({"a": POINT, "b": ref("#/properties/a")}),
        "{a?: {x: integer}, b?: {x: integer}}",
        {"b": {"x": 1}},
    ),
    "a tuple in draft 7, and a reference into it": (
        record(
            {
                "t": {"type": "array", "items": [POINT, STRING], "additionalItems": False},
                "p": ref("#/properties/t/items/0"),
            },
            **{"$schema": "http://json-schema.org/draft-07/schema#"},
        ),
        "{t?: [{x: integer}, string], p?: {x: integer}}",
        {"t": [{"x": 1}, "a"], "p": {"x": 2}},
    ),
    "definitions with escaped names": (
        record({"p": ref("#/definitions/a~1b%20c")}, definitions={"a/b c": POINT}),
        "{p?: {x: integer}}",
        {"p": {"x": 1}},
    ),
    "OpenAPI's components": (
        record(
            {"s": ref("#/components/schemas/Name")},
            components={"schemas": {"Name": STRING | {"pattern": r"^\p{L}+$"}}},
        ),
        r"{s?: string (matches ^\p{L}+$)}",
        {"s": "é"},
    ),
    "a root that is only a reference": (
        {"$id": "urn:go:args", "$ref": "#/$defs/Args", "$defs": {"Args": POINT | CLOSED}},
        "{x: integer}",
        {"x": 1},
    ),
    "references by id and by anchor": (
        record(
            {"a": ref("Point"), "b": ref("#n")},
            **{"$defs": {"P": POINT | {"$id": "Point"}, "N": INTEGER | {"$anchor": "n"}}},
        ),
        "{a?: {x: integer}, b?: integer}",
        {"a": {"x": 1}, "b": 2},
    ),
    "recursion": (
        record({"kids": {"type": "array", "items": ref("#")}}),
        "{kids?: list[the enclosing value]}",
        {"kids": [{"kids": [{}]}]},
    ),
    "references that lead nowhere": (
        record({"a": ref("#/$defs/Gone"), "b": ref("other.json"), "c": ref("#/properties/c")}),
        "{a?: any, b?: any, c?: any}",
        {"a": 1, "b": 2, "c": 3},
    ),
    "an intersection of closed objects": (
        {"allOf": [needs("a", **CLOSED), needs("b", **CLOSED)]},
        "{a: integer, b: integer}",
        {"a": 1, "b": 2},
    ),
    "a property that is declared twice": (
        {"allOf": [record({"a": INTEGER}), record({"a": {"description": "Age", "default": 3}})]},
        "{a: integer = 3 (Age)}",
        {"a": 1},
    ),
    "oneOf": (
        record({"c": STRING}, oneOf=[needs("a"), needs("b")]),
        "{c?: string, a: integer} or S.f{c?: string, b: integer}",
        {"b": 2, "c": "x"},
    ),
    "a union in a union": (
        {"anyOf": [needs("a"), {"oneOf": [needs("b"), needs("c")]}]},
        "{a: integer} or S.f{b: integer} or S.f{c: integer}",
        {"c": 1},
    ),
    "an intersection of unions": (
        {"allOf": [{"oneOf": [needs("a"), needs("b")]}, {"anyOf": [needs("c")]}]},
        "{a: integer, c: integer} or S.f{b: integer, c: integer}",
        {"b": 1, "c": 2},
    ),
    "branches that differ only in their patterns": (
        record({"s": {"oneOf": [STRING | {"pattern": "^a"}, STRING | {"pattern": r"^(?<n>\d)"}]}}),
        r"{s?: string (matches ^a) | string (matches ^(?<n>\d))}",
        {"s": "1"},
    ),
    "boolean schemas": (
        record({"a": True, "b": False, "c": {"type": "array", "items": True}}),
        "{a?: any, b?: nothing, c?: list}",
        {"a": 1, "c": [2]},
    ),
    "an open object": (POINT, "{x: integer}", {"x": 1, "more": 2}),
    "a free-form object": ({"additionalProperties": {}}, "{...}", {"a": 1}),
    "keys that match a pattern": (
        {"patternProperties": {r"^\p{Lu}": STRING}, **CLOSED},
        "{...: string}",
        {"É": "a"},
    ),
    "properties that have the names of keywords": (
        record({"$ref": STRING, "pattern": STRING, "type": STRING}, **CLOSED),
        "{$ref?: string, pattern?: string, type?: string}",
        {"$ref": "a", "pattern": "b", "type": "c"},
    ),
    "OpenAPI's nullable": (
        record({"a": STRING | {"nullable": True}, "b": {"enum": ["x"], "nullable": True}}),
        '{a?: string | nil, b?: "x" | nil}',
        {"a": None, "b": None},
    ),
    "a pointer in Go": (
        record({"p": POINT | {"type": ["null", "object"]}}),
        "{p?: {x: integer} | nil}",
        {"p": None},
    ),
    "an exclusive bound in draft 4": (
        record({"n": INTEGER | {"minimum": 0, "exclusiveMinimum": True}}),
        "{n?: integer (> 0)}",
        {"n": 1},
    ),
    "a multiple that rounding hides": (
        record({"n": {"type": "number", "multipleOf": 0.01}}),
        "{n?: number (a multiple of 0.01)}",
        {"n": 19.99},
    ),
    "a required field that has a default": (
        record({"a": INTEGER | {"default": 1}}, required=["a"]),
        "{a: integer = 1}",
        {},
    ),
    "keywords of the wrong type": (
        record({"a": "string", "b": {"type": "file", "required": True, "enum": None}}, required=1),
        "{a?: any, b?: file}",
        {"a": 1, "b": 2},
    ),
}


@pytest.mark.parametrize(("schema", "shown", "arguments"), CASES.values(), ids=CASES)
async def test_a_schema_is_shown_with_its_fields_and_takes_what_the_server_takes(
    scripted, schema, shown, arguments
):
    scripted.add("f", inputSchema=schema)
    async with Orchestrator() as orc:
        assert f"\nS.f{shown}\n" in await scripted.prompt(orc)
        (await orc.eval(scripted.agent(), f"S.f(**{arguments})", language="python")).unwrap()
    assert scripted.calls == [("f", arguments)]


async def test_luas_empty_table_is_sent_as_what_an_odd_schema_asks_for(scripted):
    fields = {
        "map": {"type": "object", "nullable": True, "required": True},
        "untyped": {"properties": {"x": INTEGER}},
        "either": {"oneOf": [STRING, ref("#/properties/map")]},
        "list": {"type": "array", "items": [STRING]},
    }
    scripted.add("f", inputSchema=record(fields))
    async with Orchestrator() as orc:
        script = "S.f{map = {}, untyped = {}, either = {}, list = {}}"
        (await orc.eval(scripted.agent(), script)).unwrap()
    assert scripted.calls == [("f", {"map": {}, "untyped": {}, "either": {}, "list": []})]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("x=1, y=2", "'y' was unexpected"),
        ("x='1'", "x: '1' is not of type 'integer'"),
        ("u=1.5", "u: 1.5 is not valid"),
        ("p={}, x=1", "p.x: Field required"),
        ("x=1, any=[float('nan')]", "not JSON compliant"),
        ("x=1, any=b'\\xff'", "can't decode byte 0xff"),
    ],
)
async def test_arguments_that_certainly_do_not_fit_are_not_sent(scripted, arguments, problem):
    fields = {"x": INTEGER, "p": POINT | {"minProperties": "odd"}, "any": True}
    fields["u"] = {"oneOf": [STRING, INTEGER]}
    scripted.add("f", inputSchema=record(fields, **CLOSED))
    async with Orchestrator() as orc:
        outcome = await orc.eval(scripted.agent(), f"S.f({arguments})", language="python")
    assert problem in outcome.reason.message and scripted.calls == []


async def test_a_dataframe_is_sent_as_records(scripted):
    pytest.importorskip("pyarrow")
    scripted.add("f")
    script = "import pandas; S.f(rows=pandas.DataFrame({'n': [1, 2]}))"
    async with Orchestrator() as orc:
        (await orc.eval(scripted.agent(), script, language="python", dataframes=True)).unwrap()
    assert scripted.calls == [("f", {"rows": [{"n": 1}, {"n": 2}]})]


async def test_a_lone_surrogate_is_sent_as_the_replacement_character(scripted):
    scripted.add("f")
    async with Orchestrator() as orc:
        (await orc.eval(scripted.agent(), "S.f(s='a\\ud800')", language="python")).unwrap()
    assert scripted.calls == [("f", {"s": "a\ufffd"})]


async def test_malformed_tools_are_repaired_and_take_no_other_down(scripted, orc, caplog):
    odd = [
        {"inputSchema": None},
        {"inputSchema": "{}"},
        {"inputSchema": {}},
        {"inputSchema": {"type": "object", "properties": [], "required": None, "$schema": 7}},
        {"outputSchema": {"type": "array"}},
        {"outputSchema": record({"result": True})},
        {"description": 5, "annotations": {"readOnlyHint": "perhaps"}, "icons": "none"},
    ]
    for n, definition in enumerate(odd):
        scripted.add(f"f{n}", **definition)
    scripted.add("bare")
    del scripted.tools[-1]["inputSchema"]
    scripted.tools += [None, {"description": "Nameless"}]
    calls = [f"S.f{n}()" for n in range(len(odd))]
    (await orc.eval(scripted.agent(), "\n".join([*calls, "S.bare()"]))).unwrap()
    assert len(scripted.calls) == len(odd) + 1
    assert "S.bare" in await scripted.prompt(orc) and "Nameless" in caplog.text


async def test_every_tool_gets_a_name_that_a_snippet_can_call(scripted, orc):
    names = ["a.b", "a_b", "2fa", "天気", "", "_hidden", "__class__", "__name__", "class", "keys"]
    for name in names:
        scripted.add(name)
    lines = (await scripted.prompt(orc)).splitlines()
    calls = [f"{line[:-2]}()" for line in lines if line.startswith("S.")]
    (await orc.eval(scripted.agent(), "\n".join(calls))).unwrap()
    assert sorted(name for name, _ in scripted.calls) == sorted(names)


KEYWORDS = [
    *("type", "properties", "required", "additionalProperties", "patternProperties"),
    *("items", "prefixItems", "additionalItems", "allOf", "anyOf", "oneOf", "not"),
    *("$ref", "$defs", "$id", "$schema", "enum", "const", "default", "nullable"),
    *("minimum", "exclusiveMinimum", "minLength", "description", "format", "title", "a"),
]
LEAVES = [
    *("object", "array", "string", "a", "#", "#/properties/a", "#/allOf/0"),
    *(None, True, False, -1, 2, 0.5),
]
REFUSED = {34, 36, 61, 72, 115, 121, 135, 142, 157}
"""The schemas, by number, that have a `const` or a `type` which `{a = {}}` does not satisfy."""


def junk_schema(random, depth=2):
    return {random.choice(KEYWORDS): junk(random, depth) for _ in range(random.randrange(5))}


def junk(random, depth):
    match random.randrange(3) if depth else None:
        case 0:
            return junk_schema(random, depth - 1)
        case 1:
            return [junk(random, depth - 1) for _ in range(random.randrange(4))]
    return random.choice(LEAVES)


async def test_whatever_its_schemas_hold_a_tool_is_called_unless_its_argument_is_bad(scripted):
    random, refused = Random(0), {}
    for n in range(160):
        schema = junk_schema(random)
        schema = [schema, record({"a": schema}), record({"result": schema})][n % 3]
        scripted.add(f"f{n}", inputSchema=schema, outputSchema=schema)
    async with Orchestrator() as orc:
        assert "S.f159{" in await scripted.prompt(orc)
        chat = await orc.start(scripted.agent())
        for n in range(160):
            if not (outcome := await chat.eval(f"S.f{n}{{a = {{}}}}")).ok:
                refused[n] = outcome.reason.message
    assert refused.keys() == REFUSED
    assert all(f"bad call to S.f{n}: " in refused[n] for n in refused)
    assert [name for name, _ in scripted.calls] == [f"f{n}" for n in range(160) if n not in REFUSED]
