"""The inputs that several properties use."""

from hypothesis import strategies as st

LANGUAGES = st.sampled_from(["lua", "python"])

# MessagePack changes its encoding of a number or a length at each of these.
_EDGES = [2**bits + step for bits in (4, 5, 7, 8, 15, 16, 31, 32, 53, 63) for step in (-1, 0)]
INTEGERS = (st.sampled_from([*_EDGES, *(-n for n in _EDGES)]) | st.integers()).filter(
    lambda n: -(2**63) <= n < 2**63
)
WIDE_INTEGERS = st.integers(2**63, 2**200) | st.integers(-(2**200), -(2**63) - 1)
TEXTS = st.text(max_size=8) | st.sampled_from([n * "a" for n in (31, 32, 200, 255, 256)])
SURROGATES = st.text(st.sampled_from("a\u00e9\ud800\udc00"), min_size=1, max_size=3)


def nested(scalars, keys, max_leaves=20):
    """Lists and maps of these scalars. Some have more items than a one-byte header can count."""
    return st.recursive(
        scalars,
        lambda inner: st.one_of(
            st.lists(inner, max_size=5),
            st.dictionaries(keys, inner, max_size=5),
            scalars.map(lambda item: [item] * 17),
            scalars.map(lambda item: dict.fromkeys("abcdefghijklmnopq", item)),
        ),
        max_leaves=max_leaves,
    )


_SHARED = st.none() | st.booleans() | INTEGERS | TEXTS
_KEYS = TEXTS | INTEGERS | st.none() | st.just(0.5)
_NOT_TEXT = st.binary(max_size=8).map(lambda data: b"\xff" + data)

JSON_VALUES = nested(_SHARED | st.floats(allow_nan=False, allow_infinity=False), TEXTS)
LUA_VALUES = nested(_SHARED | st.floats() | _NOT_TEXT, _KEYS | _NOT_TEXT)
"""The plain data that Lua can hold as it is."""
PLAIN_VALUES = nested(
    _SHARED | st.floats() | st.binary(max_size=8) | WIDE_INTEGERS | SURROGATES,
    _KEYS | st.booleans() | st.binary(max_size=3) | SURROGATES,
)

EDITS = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=3
)


def edited(data, edits):
    """Apply `EDITS` to some bytes. Each replaces a few of them with a few others."""
    for place, length, new in edits:
        at = place % (len(data) + 1)
        data = data[:at] + new + data[at + length :]
    return data


def exactly(value):
    """A form that is equal only if the types are too, and in which NaN equals itself."""
    if isinstance(value, dict):
        return {repr(key): exactly(item) for key, item in value.items()}
    return [*map(exactly, value)] if isinstance(value, list) else repr(value)
