"""Changes to a pydantic schema that bound how long pydantic can work without yielding.

Each function here takes one node of a core schema, and returns the node to use in its place. The
yields make exponential work, such as that of a recursive union, end at the caller's deadline.
"""

import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pydantic_core import InitErrorDetails, PydanticCustomError, PydanticKnownError, ValidationError
from pydantic_core import core_schema as schemas

from sandbox._host.base.errors import PROBLEMS_SHOWN
from sandbox._host.values.core_schemas import LISTS, MAPS, RECORDS, Node, with_items
from sandbox._host.values.patterns import matches
from sandbox._host.values.plain import is_small
from sandbox._wire import bounds
from sandbox._wire.pacing import pause

hashed_values: ContextVar[dict[int, list[Any]]] = ContextVar("hashed_values")
"""The keys and the items of sets that one validation has met, by their hashes."""

# The time to convert these grows faster than the input, or their error message quotes the input.
_ONLY_SMALL = frozenset({"decimal", "fraction", "complex", "enum", "uuid"})
_HUGE_EXPONENT = re.compile(r"[eE][-+]?[\d_]{5}")
_MESSAGE_LENGTH = 300


def before(hook: Callable[[Any], Any], node: Any) -> Any:
    return schemas.no_info_before_validator_function(hook, node)


def around(hook: Callable[[Any, Any], Any], node: Any) -> Any:
    return schemas.no_info_wrap_validator_function(hook, node)


def limited(node: Node, config: Node, *, for_large_values: bool) -> Any:
    """Return a node that refuses any input on which its own work could take long."""
    kind = node["type"]
    if kind in LISTS | MAPS:
        node = _limited_collection(node)
        # A large value could have a million errors, and so only its first is reported.
        sliced = with_items(node, _yielding) | {"fail_fast": True}
        return sliced if for_large_values else node
    if kind in RECORDS and _reads_undeclared_keys(node, config):
        return before(_few_keys, node)
    if kind == "str" and "pattern" in node:
        return _limited_pattern(node, config)
    if kind in ("url", "multi-host-url"):
        return before(_short_text, node)
    if kind == "tagged-union" and not callable(node["discriminator"]):
        return before(_small_tag(node["discriminator"]), node)
    if kind in _ONLY_SMALL or (kind == "function-plain" and _is_pydantics(node["function"])):
        return before(_small, before(_small_exponent, node) if kind == "fraction" else node)
    return around(with_few_errors, node) if kind == "definition-ref" else node


def with_few_errors(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Yield, validate, and keep only the first errors. In a recursive type, they can multiply."""
    pause()
    try:
        return validate(value)
    except ValidationError as error:
        if error.error_count() <= 2 * PROBLEMS_SHOWN:
            raise
        first = error.errors(include_url=False, include_context=False)[:PROBLEMS_SHOWN]
    raise ValidationError.from_exception_data("", [*map(_as_new_error, first)])


def _as_new_error(error: Any) -> InitErrorDetails:
    kind = PydanticCustomError(error["type"], error["msg"][:_MESSAGE_LENGTH])
    return InitErrorDetails(type=kind, loc=error["loc"], input=_if_bytes(error["input"]))


def _if_bytes(value: Any) -> bytes | None:
    """Keep no part of the input but this sign that it may hold text that was cut."""
    return b"" if isinstance(value, bytes) else None


def _yielding(item: Node) -> Any:
    if item["type"] == "default":  # pydantic finds an item's default only on its outermost node
        return item | {"schema": _yielding(item["schema"])}
    return before(_yield_before, item)


def _yield_before(value: Any) -> Any:
    pause()
    return value


def _limited_collection(node: Node) -> Node:
    key = "keys_schema" if node["type"] in MAPS else "items_schema"
    hashed = node.get(key, {"type": "any"})
    if node["type"] in ("list", "deque", "tuple") or hashed["type"] == "str":
        return node
    return node | {key: schemas.no_info_after_validator_function(_rare_hash, hashed)}


def _rare_hash(value: Any) -> Any:
    """Refuse values that were chosen to share a hash, which make a set or a map quadratic."""
    # The hash of text is salted, and few integers of 64 bits share one.
    if isinstance(value, str | bytes) or (type(value) is int and value.bit_length() <= 64):
        return value
    try:
        alike = hashed_values.get({}).setdefault(hash(value), [])
    except TypeError:
        return value  # pydantic reports that it is not hashable
    if value not in alike:
        alike.append(value)
    if len(alike) > bounds.EQUAL_HASHES:
        raise ValueError(f"more than {bounds.EQUAL_HASHES} different values have the same hash")
    return value


def _reads_undeclared_keys(record: Node, config: Node) -> bool:
    behavior = record.get("extra_behavior") or config.get("extra_fields_behavior")
    return behavior in ("forbid", "allow")


def _few_keys(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > bounds.UNDECLARED_KEYS:
        raise ValueError(f"a record may have {bounds.UNDECLARED_KEYS:,} keys")
    return value


def _limited_pattern(node: Node, config: Node) -> Any:
    pattern = node["pattern"]
    if isinstance(pattern, str):
        if node.get("regex_engine", config.get("regex_engine")) != "python-re":
            return before(_short_text, node)
        pattern = re.compile(pattern)
    # pydantic matches the text after stripping it, but before changing its case.
    strips = node.get("strip_whitespace", config.get("str_strip_whitespace"))

    def match(value: Any, validate: Callable[[Any], str]) -> str:
        validated = validate(value)
        text = value if isinstance(value, str) else validated
        if not matches(pattern, text.strip() if strips else text):
            raise PydanticKnownError("string_pattern_mismatch", {"pattern": pattern.pattern})
        return validated

    return around(match, {key: item for key, item in node.items() if key != "pattern"})


def _short_text(value: Any) -> Any:
    if isinstance(value, str | bytes) and len(value) > bounds.MATCHED_TEXT:
        raise ValueError(f"this text may have {bounds.MATCHED_TEXT:,} characters")
    return value


def _small_tag(discriminator: Any) -> Callable[[Any], Any]:
    # A discriminator is a name, a path such as ["a", 0], or a list of paths.
    paths = discriminator if isinstance(discriminator, list) else [discriminator]
    names = [path[0] if isinstance(path, list) else path for path in paths]

    def check(value: Any) -> Any:
        if isinstance(value, dict):
            _small([value.get(name) for name in names])
        return value

    return check


def _is_pydantics(function: Node) -> bool:
    return str(getattr(function["function"], "__module__", "")).startswith("pydantic.")


def _small(value: Any) -> Any:
    if not is_small(value):
        raise ValueError("this type takes at most 10,000 characters, or 4,200 digits")
    return value


def _small_exponent(value: Any) -> Any:
    if isinstance(value, str) and _HUGE_EXPONENT.search(value):
        raise ValueError("the exponent of a fraction may have four digits")
    return value
