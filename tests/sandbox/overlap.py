"""Host functions that show which of a snippet's calls overlap, and which are cancelled."""

import anyio

from sandbox import Sandbox


class Host:
    def __init__(self):
        self.made, self.cancelled = [], []
        self.most_at_once = self._at_once = 0
        self._waiting, self._all_there = 0, anyio.Event()
        self._hanging = anyio.Event()

    def sandbox(self, **options):
        functions = [self.get, self.meet, self.hang, self.fail, self.after_hang]
        return Sandbox("python", functions={f.__name__: f for f in functions}, **options)

    async def get(self, n):
        self.made.append(n)
        return n

    async def meet(self, n: int, parties: int = 3):
        """Return ten times `n`, but only once this many calls are in flight together."""
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        all_there = self._all_there
        self._waiting += 1
        if self._waiting == parties:
            all_there.set()
            self._waiting, self._all_there = 0, anyio.Event()
        await all_there.wait()
        self._at_once -= 1
        return n * 10

    async def hang(self, n: int = 0):
        self._hanging.set()
        try:
            await anyio.sleep_forever()
        finally:
            self.cancelled.append(n)

    async def after_hang(self):
        """Return once `hang` has been called."""
        await self._hanging.wait()
        return True

    async def fail(self, n):
        raise ValueError(f"no {n}")


async def value_of(box, code):
    result = await box.run(code)
    assert (result.error, result.output) == (None, ""), result
    return result.value
