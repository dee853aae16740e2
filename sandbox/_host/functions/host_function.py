"""Wraps a function of the host so that snippets can call it."""

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing, nullcontext
from typing import Any

import anyio.lowlevel

from sandbox._host.base.concurrency import call_function, run_in_thread
from sandbox._host.base.slices import in_slices
from sandbox._host.functions.arguments import signature_of
from sandbox._host.functions.calls import CallFailed, SnippetCall
from sandbox._host.functions.marks import marks_of, one_at_a_time, without_marks
from sandbox._host.values.plain import ItemCopier
from sandbox._host.values.validation import Validator
from sandbox._wire import bounds
from sandbox._wire.forking import Language
from sandbox._wire.messages import UNKNOWN, WrittenCall
from sandbox._wire.values import SCALARS

_ITEMS_PER_CHECKPOINT = 256
_NOT_ITERATORS = SCALARS | {str, list, dict}
"""The usual results, for which asking an abstract class is slow."""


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

    def mistakes_in(self, call: WrittenCall, language: Language) -> list[str]:
        """Return the error that `bind_call` is sure to give for a call, in a list, or else `[]`.

        Args:
            call: A call to this function, as a snippet's source has it.
            language: As for `call`.
        """
        args, kwargs = call.args, call.kwargs
        if call.has_more or (language == "lua" and args == [UNKNOWN]):  # it may hold keywords
            return []
        try:
            if language == "lua":
                args, kwargs = self.signature.from_lua(args)
            self.signature.bind(self.name, args, kwargs, ahead=True)
        except TypeError as error:
            return [str(error)]
        return []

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

    def name_arguments(self, call: SnippetCall, language: Language) -> dict[str, Any]:
        """Return a call's arguments by their parameters' names, without validating them.

        Args:
            call: A call to this function.
            language: As for `call`.
        """
        given = self.signature.from_lua(call.args) if language == "lua" else call[1:3]
        return self.signature.by_name(*given)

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
            is_few = len(args) + len(kwargs) < 10
            if is_few and SCALARS.issuperset(map(type, (*args, *kwargs.values()))):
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
            has_turn: Whether the caller already holds a `sequential` function's lock.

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
        if type(result) not in _NOT_ITERATORS and isinstance(result, Iterator | AsyncIterator):
            return await _collect(result, validator)
        if validator and validator.has_own_form:
            return await in_slices(validator.serialize, result)
        return result


async def _collect(
    items: Iterator[Any] | AsyncIterator[Any], list_type: Validator | None
) -> list[Any]:
    """Run a generator to its end, and return its items as plain data, within one value's limits."""
    copier, found = ItemCopier(or_repr=False, outer_levels=-1, dataframes=True), list[Any]()

    def add(item: Any) -> None:
        if len(found) == bounds.VALUE_ELEMENTS:
            raise ValueError(bounds.TOO_MANY)
        [item] = list_type.serialize([item]) if list_type else [item]
        # It is copied at once, since a generator may reuse one object.
        found.append(copier.copy(item))

    if isinstance(items, AsyncIterator):
        async with aclosing(items) if isinstance(items, AsyncGenerator) else nullcontext():
            async for item in items:
                await in_slices(add, item)
                if not len(found) % _ITEMS_PER_CHECKPOINT:
                    await anyio.lowlevel.checkpoint()
        return found

    cancelled = threading.Event()

    def drain() -> None:
        with closing(items) if isinstance(items, Generator) else nullcontext():
            for item in items:
                if cancelled.is_set():
                    break
                add(item)

    try:
        await run_in_thread(drain)
    finally:
        cancelled.set()
    return found
