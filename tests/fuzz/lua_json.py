"""Lua's `json` table, against Python's module."""

import json

from hypothesis import strategies as st

from sandbox import Sandbox
from tests.fuzz.properties import for_all
from tests.fuzz.strategies import EDITS, JSON_VALUES, LUA_VALUES, edited, exactly

TOKENS = [
    *'[]{},:" ',
    *('"a"', '"a":', "1", "-0", "0.5", "1e999", "9" * 19, "9" * 5000, "null", "true", "NaN"),
    *(r"\ud800", r"\udc00", r"\u0000", "\ufeff", "\0", "[" * 101, "]" * 101, "[" * 5000),
]
DAMAGED = st.one_of(
    st.builds(edited, JSON_VALUES.map(lambda value: json.dumps(value).encode()), EDITS),
    st.lists(st.sampled_from(TOKENS), max_size=8).map(lambda tokens: "".join(tokens).encode()),
)


def run(code, value):
    with Sandbox("lua") as box:
        return box.run_sync(code, inputs={"x": value})


@for_all(JSON_VALUES, st.booleans(), st.sampled_from([None, 1]), examples=100)
def decoding_and_encoding_agree_with_pythons(value, ensure_ascii, indent):
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent)
    result = run("local v = json.decode(x); return {value = v, text = json.encode(v)}", text)
    assert exactly(result.value.get("value")) == exactly(value)
    assert exactly(json.loads(result.value["text"])) == exactly(value)


@for_all(DAMAGED, examples=100)
def any_text_is_decoded_or_raises_an_error_that_names_the_cause(text):
    result = run("local ok, v = pcall(json.decode, x); return {ok = ok, why = not ok and v}", text)
    assert result.error is None
    if result.value["ok"]:
        json.loads(text.decode("utf-8-sig", "surrogatepass"))
    else:
        assert any(cause in result.value["why"] for cause in ("json: ", "64 bits", "two keys"))


@for_all(LUA_VALUES | st.just({1: "a", "1": "b"}), examples=100)
def what_is_encoded_is_json_with_no_key_twice(value):
    def check_keys(pairs):
        assert len(dict(pairs)) == len(pairs)

    result = run("return json.encode(x)", value)
    if result.error:
        assert result.error.kind == "runtime" and "json: " in result.error.message
    else:
        json.loads(result.value, object_pairs_hook=check_keys)
