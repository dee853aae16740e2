from collections.abc import Iterable, Mapping
from functools import partial
from typing import Self

from sandbox._host import forks
from sandbox._host.background import background, interruptible
from sandbox._host.errors import SandboxError
from sandbox._host.functions import Functions, FunctionTable
from sandbox._host.image import choose_image
from sandbox._host.limits import Limits
from sandbox._host.result import Result
from sandbox._host.session import Session
from sandbox._wire.messages import Isolation, Language


class Sandbox:
    """A confined process in which snippets run, one after another, sharing their variables.

    Under `async with`, host functions run on the caller's event loop. Under `with`, or with
    neither, they run on a background loop until `close()`.
    """

    def __init__(
        self,
        language: Language = "lua",
        *,
        functions: Functions | None = None,
        limits: Limits | None = None,
        allow_imports: Iterable[str] = (),
        isolation: Isolation = "kernel",
    ) -> None:
        self._image = choose_image(language, isolation, allow_imports)
        forks.warm(self._image)
        self._functions = FunctionTable(functions or {}, language)
        self._session = Session(self._image, self._functions.interface, limits or Limits())
        self._on_callers_loop = False

    @property
    def isolation(self) -> Isolation:
        """`"kernel"`, or `"process"` where the kernel does not confine the snippets."""
        return self._image.isolation

    async def run(self, code: str, *, inputs: Mapping[str, object] | None = None) -> Result:
        """Run a snippet, with each of `inputs` copied into a variable first."""
        run = partial(self._session.run, code, self._functions, inputs)
        return await (interruptible if self._on_callers_loop else background().run)(run)

    def run_sync(self, code: str, *, inputs: Mapping[str, object] | None = None) -> Result:
        """`run`, blocking."""
        self._refuse_on_callers_loop("use `await box.run(...)`")
        return background().block_on(partial(self._session.run, code, self._functions, inputs))

    def close(self) -> None:
        """End the process, and any run that is under way."""
        self._refuse_on_callers_loop("it closes at the end of that block")
        background().block_on(self._session.close)

    async def __aenter__(self) -> Self:
        await self._session.start()
        self._on_callers_loop = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
        self._on_callers_loop = False

    def __enter__(self) -> Self:
        background().block_on(self._session.start)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_on_callers_loop(self, advice: str) -> None:
        if self._on_callers_loop:
            raise SandboxError(f"this sandbox was opened with `async with`: {advice}")
