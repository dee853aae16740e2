"""A call's arguments, in the one form that every kind of tool gives them.

A person, `when`, the hook and the tool all get theirs from the same object, so they cannot differ.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

from sandbox.embedding import HostFunction, pack, to_plain, unpack

Values: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class CheckedArguments:
    values: Values
    """What the tool is called with. Its validators have run."""
    describe: Callable[[Values], Values]
    """Gives such values by the names that a model knows, with the defaults that will apply."""
    amend: Callable[[Values, Values], Values]
    """Takes such values and some that were described, and validates those in place of them."""

    def show(self) -> Values:
        return self.describe(self.values)

    def amended(self, changes: Values) -> Self:
        return replace(self, values=self.amend(self.values, changes))

    def as_shown(self, shown: bytes) -> Self:
        """Put back what has come out differently since, such as a default or a factory's value.

        That may not be possible, so the result still has to be compared with `shown`.
        """
        with suppress(Exception):  # the tool's validators run here, and may raise anything
            now = to_plain(self.show(), or_repr=True, outer_levels=1)
            earlier = unpack(shown)
            if names := differences(shown, pack(now)) & earlier.keys() & now.keys():
                return self.amended({name: earlier[name] for name in names})
        return self


def differences(first: bytes, second: bytes) -> set[str]:
    """Name the arguments that differ between two packed maps. Unlike `==`, it tells 1 from true."""
    one, other = unpack(first), unpack(second)
    shared = one.keys() & other.keys()
    return {name for name in {*one, *other} if name not in shared} | {
        name for name in shared if pack(one[name]) != pack(other[name])
    }


def of_function(function: HostFunction, bound: Values) -> CheckedArguments:
    """Complete what `function.bind_call` returned. This runs the factories of its defaults."""
    values = function.signature.with_field_defaults(bound)
    return CheckedArguments(values, partial(_described, function), partial(_amended, function))


def _described(function: HostFunction, values: Values) -> Values:
    shown, signature = {}, function.signature
    for parameter in signature.parameters:
        name, validator = parameter.name, signature.validators.get(parameter.name)
        if name in values:
            is_single = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            shown[name] = (
                validator.serialize(values[name]) if validator and is_single else values[name]
            )
        elif parameter.default is not parameter.empty:
            with suppress(TypeError, ValueError):  # a default that is not data is the host's affair
                shown[name] = to_plain(parameter.default)
    return shown


def _amended(function: HostFunction, values: Values, changes: Values) -> Values:
    signature = function.signature
    return values | {
        name: signature.validated(name, value) if name in signature.validators else value
        for name, value in changes.items()
    }
