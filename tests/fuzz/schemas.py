"""The reading of JSON Schemas: against plain jsonschema, and on schemas that are malformed."""

import json
from contextlib import suppress

import jsonschema
from hypothesis import strategies as st

from orchestrator import ConfigError
from orchestrator._mcp.results import ToolResults
from orchestrator._model.prompts.notation import Notation
from orchestrator._spec.validation.json_schemas import with_definitions_apart
from orchestrator._spec.validation.schema import schema_of
from orchestrator._spec.validation.tool_arguments import ToolArguments, checkable_part
from sandbox.embedding import Mismatch
from tests.fuzz.properties import for_all
from tests.fuzz.strategies import LANGUAGES, PLAIN_VALUES

# There are few names and values, so that a schema and its data often meet.
NAMES = st.sampled_from(["a", "b", "ab"])
NUMBERS = st.sampled_from([0, 1, 1.0, -1, 2, 0.5, 2**53 + 1, float(2**53)])
SCALARS = NAMES | NUMBERS | st.sampled_from([None, True, False, "", "[]", "[1]", '{"a": 1}'])
DATA = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PATTERNS = st.sampled_from(["a", "^a", "b$", "^.$", "^(?!a)", r"(.)\1"])


def keywords(names, values):
    return st.tuples(st.sampled_from(names.split()), values)


def schemas_of(*pairs):
    return st.lists(st.one_of(pairs), min_size=1, max_size=3).map(dict)


ASSERTIONS = [
    keywords("type", TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True)),
    keywords("const default", DATA),
    keywords("enum", st.lists(DATA, min_size=1, max_size=3)),
    keywords("minimum maximum exclusiveMinimum", NUMBERS),
    keywords("minLength maxItems minProperties minContains", st.integers(0, 2)),
    keywords("multipleOf", st.sampled_from([2, 0.5])),
    keywords("required", st.lists(NAMES, unique=True)),
    keywords("uniqueItems", st.booleans()),
    keywords("pattern", PATTERNS),
]


def schemas_with(*leaves):
    def around(inner):
        return schemas_of(
            st.one_of(ASSERTIONS),
            keywords("items contains additionalProperties propertyNames", inner),
            keywords("not if then else unevaluatedItems unevaluatedProperties", inner),
            keywords("allOf anyOf oneOf prefixItems", st.lists(inner, min_size=1, max_size=3)),
            keywords("properties dependentSchemas", st.dictionaries(NAMES, inner, max_size=2)),
            keywords("patternProperties", st.dictionaries(PATTERNS, inner, max_size=2)),
        )

    plain = st.one_of(st.booleans(), schemas_of(*ASSERTIONS), *leaves)
    return around(st.recursive(plain, around, max_leaves=4))


REFERENCES = st.sampled_from(
    [{"$ref": "#/$defs/D"}, {"$ref": "#d"}, {"type": "array", "items": {"$ref": "#"}}]
)
VALID = st.builds(
    lambda body, shared: json.loads(json.dumps(body | {"$defs": {"D": shared | {"$anchor": "d"}}})),
    schemas_with(REFERENCES)
    # These two keywords depend on all the others, so they are given more of the inputs.
    | st.builds(
        lambda others, rest: others | {"unevaluatedItems": rest, "unevaluatedProperties": rest},
        schemas_with(REFERENCES),
        st.sampled_from([False, {"type": "integer"}]),
    ),
    schemas_with(),
)

KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "additionalProperties", "patternProperties"),
        *("items", "prefixItems", "additionalItems", "allOf", "anyOf", "oneOf", "not"),
        *("$ref", "$defs", "$id", "$schema", "enum", "const", "default", "nullable"),
        *("minimum", "exclusiveMinimum", "minLength", "description", "format", "title", "a"),
        *("pattern", "$anchor", "$dynamicRef", "dependencies", "definitions"),
    ]
)
POINTERS = st.sampled_from(["#", "#/properties/a", "#/allOf/0", "#/type", "#/a", "#a", "a"])
CIRCLES = st.sampled_from([{"$ref": "#"}, {"$dynamicRef": "#"}, {"not": {"$ref": "#"}}])
DRAFTS = st.sampled_from([f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4, 7)])
JUNK = st.recursive(
    st.one_of(TYPES, POINTERS, PATTERNS, st.sampled_from([None, True, False, -1, 2, 0.5, "("])),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=12,
)
ODD = st.builds(
    lambda first, second: first | second,
    schemas_with(POINTERS.map(lambda pointer: {"$ref": pointer}), CIRCLES) | st.just({}),
    st.dictionaries(KEYWORDS, JUNK, max_size=3) | schemas_of(keywords("$schema", DRAFTS)),
)
"""Schemas that are malformed, or whose references lead nowhere or round in a circle."""


def fits(data, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(data)


@for_all(VALID, st.lists(DATA, min_size=1, max_size=5), examples=60)
def the_verdict_is_jsonschemas_unless_a_repair_makes_the_data_fit(schema, samples):
    ours = schema_of(schema, "returns")
    for data in samples:
        try:
            accepted = ours.validate(data)
        except Mismatch:
            assert not fits(data, schema)
        else:
            assert repr(accepted) == repr(data) if fits(data, schema) else fits(accepted, schema)


@for_all(VALID, st.lists(DATA, min_size=1, max_size=5), examples=60)
def a_schema_means_the_same_with_its_definitions_apart(schema, samples):
    body, definitions = with_definitions_apart(schema)
    for data in samples:
        assert fits(data, body | {"$defs": definitions}) == fits(data, schema)


@for_all(ODD, DATA | PLAIN_VALUES, examples=100)
def any_schema_is_refused_at_once_or_gives_a_verdict(schema, data):
    try:
        ours = schema_of(schema, "returns")
    except ConfigError:
        return
    with suppress(Mismatch):
        ours.validate(data)


@for_all(ODD, DATA | PLAIN_VALUES, LANGUAGES, examples=100)
def any_schema_of_an_mcp_tool_is_shown_and_takes_json_or_names_a_bad_call(schema, data, language):
    assert Notation(language).call("f", schema).startswith("f")
    jsonschema.Draft202012Validator.check_schema(checkable_part(schema))
    assert Notation(language).shape(ToolResults(schema).schema) is not None
    try:
        sent = ToolArguments("f", schema, None).bind([], {"a": data})
    except TypeError as error:
        assert str(error).startswith("bad call to f")
    else:
        assert json.loads(json.dumps(sent, ensure_ascii=False, allow_nan=False).encode()) == sent
