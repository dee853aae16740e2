"""Wraps a function of the host so that snippets can call it."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from sandbox._host.arguments import signature_of
from sandbox._host.calls import CallFailed
from sandbox._host.concurrency import call_function
from sandbox._host.marks import marks_of, without_marks
from sandbox._host.plain import collect
from sandbox._host.sequential import one_at_a_time
from sandbox._host.slices import in_slices
from sandbox._wire.messages import Language
from sandbox._wire.values import SCALARS

_NEVER_ITERATORS = frozenset({type(None), bool, int, float, str, list, dict})  # quick to rule out


class HostFunction:
    """One of your functions, with the checks that a snippet's arguments must pass.

    Args:
        name: The name that snippets call it by, for error messages.
        function: The function, sync or async. Its type hints say which arguments are valid.
        supplied: Parameters of this type are hidden from snippets, and filled by `invoke`.

    Attributes:
        name: The name that snippets call it by.
        function: The function that was passed in, without its marks.
        marks: Its marks, such as `sequential`.
        signature: Its `parameters` are those that snippets see, and its `returns` is the
            function's return type hint.

    Raises:
        TypeError: The function is not callable, or its type hints cannot be resolved.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], supplied: type | None = None
    ) -> None:
        self.marks = marks_of(function)
        function = without_marks(function)
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        self.name = name
        self.function = function
        self.signature = signature_of(function, supplied)

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Validate the arguments of a call, and return them by name.

        Args:
            args: The positional arguments that the snippet passed.
            kwargs: The keyword arguments that the snippet passed.

        Raises:
            TypeError: The arguments do not fit. The message shows how to call the function.
        """
        return self.signature.bind(self.name, args, kwargs)

    async def invoke(self, arguments: dict[str, Any], supplied: object = None) -> Any:
        """Call the function, and return its result. Any exception that it raises is raised here.

        Args:
            arguments: The validated arguments, as `bind` returns them.
            supplied: The value for the parameters that are hidden from snippets.
        """
        args, kwargs = self.signature.complete(arguments, supplied)
        return await call_function(self.function, args, kwargs)

    async def call(
        self, args: list[Any], kwargs: dict[str, Any], language: Language, supplied: object = None
    ) -> object:
        """Answer a call from a snippet: `bind` its arguments, and then `invoke` the function.

        Args:
            args: The positional arguments that the snippet passed.
            kwargs: The keyword arguments that the snippet passed.
            language: The snippet's language. In Lua, a single table can hold keyword arguments.
            supplied: The value for the parameters that are hidden from snippets.

        Returns:
            The function's result, ready for `to_plain`. For a generator, a list of its items.

        Raises:
            CallFailed: The arguments do not fit, or the function raised.
        """
        return await self.call_bound(await self.bind_call(args, kwargs, language), supplied)

    async def bind_call(
        self, args: list[Any], kwargs: dict[str, Any], language: Language
    ) -> dict[str, Any]:
        """Take the first step of `call`: validate the arguments, and return them by name.

        Args:
            args: As for `call`.
            kwargs: As for `call`.
            language: As for `call`.

        Raises:
            CallFailed: The arguments do not fit.
        """
        try:
            if language == "lua":
                args, kwargs = self.signature.from_lua(args)
            # Checking only numbers and the like cannot take long, and is not worth a slice.
            if not kwargs and len(args) < 10 and SCALARS.issuperset(map(type, args)):
                return self.bind(args, kwargs)
            return await in_slices(self.bind, args, kwargs)
        except (Exception, SystemExit) as error:
            raise CallFailed(error) from error

    async def call_bound(
        self, arguments: dict[str, Any], supplied: object = None, *, has_turn: bool = False
    ) -> object:
        """Take the second step of `call`, and return what that returns.

        Args:
            arguments: What `bind_call` returned.
            supplied: As for `call`.
            has_turn: Whether the caller has already waited for a `sequential` function's turn.

        Raises:
            CallFailed: The function raised.
        """
        try:
            if has_turn or "sequential" not in self.marks:
                return await self._result(arguments, supplied)
            async with one_at_a_time(self.function):
                return await self._result(arguments, supplied)
        except (Exception, SystemExit) as error:
            raise CallFailed(error) from error

    async def _result(self, arguments: dict[str, Any], supplied: object) -> object:
        result, validator = await self.invoke(arguments, supplied), self.signature.result
        if type(result) not in _NEVER_ITERATORS and isinstance(result, Iterator | AsyncIterator):
            return await collect(result, validator)
        if validator and validator.has_own_form:
            return await in_slices(validator.serialize, result)
        return result
