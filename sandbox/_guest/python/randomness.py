"""Makes random bytes, seeds and the process's id come from the tape."""

import importlib
import operator
import os
import random
import sys
import uuid
from collections.abc import Callable
from functools import wraps
from typing import Any

from sandbox._guest.python.native_functions import replace_functions
from sandbox._guest.tape import Tape

_SEED_SIZE = 32


class Randomness:
    """Create this before any package is imported, so that packages get the replacements."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._seeded: set[str] = set()
        """The modules whose generators a snippet has seeded, which are then left alone."""
        self._seed_numpy: Callable[[list[int]], None] | None = None
        functions: dict[str, Callable[..., Any]] = {
            "urandom": self._random_bytes_function(),
            "getpid": lambda: tape.process_id(),
        }
        if hasattr(os, "getrandom"):
            functions["getrandom"] = lambda size, flags=0: functions["urandom"](size)
        replace_functions(os, functions)
        self._seed_random = random.seed
        self._watch_random()
        # Without these, `uuid1` uses `time` and a random node, and not the machine's own.
        vars(uuid).update(_generate_time_safe=None, _GETTERS=[])

    def watch_packages(self) -> None:
        """Call this once the allowed packages are loaded."""
        if "numpy" in sys.modules:
            names = vars(importlib.import_module("numpy.random"))
            self._seed_numpy = names["seed"]
            for name in names.keys() & {"seed", "set_state", "set_bit_generator"}:
                names[name] = self._noting("numpy", names[name])
        self._seeded.clear()

    def reseed(self, seed: bytes) -> None:
        number = int.from_bytes(seed)
        if "random" not in self._seeded:
            self._seed_random(number)
        if self._seed_numpy and "numpy" not in self._seeded:
            # The two generators use one algorithm, so the extra word keeps their numbers apart.
            self._seed_numpy([*memoryview(seed).cast("I"), 1])
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["_name_sequence"] = None  # it has a generator of its own

    def _random_bytes_function(self) -> Callable[[int], bytes]:
        plain_urandom, read = os.urandom, self._tape.random_bytes

        def urandom(size: int, /) -> bytes:
            size = operator.index(size)
            return read(size) if size > 0 else plain_urandom(size)

        return urandom

    def _watch_random(self) -> None:
        plain_seed, shared = random.Random.seed, vars(random)["_inst"]

        @wraps(plain_seed)
        def seed(generator: random.Random, /, a: Any = None, version: int = 2) -> None:
            if a is None:
                a = int.from_bytes(self._tape.random_bytes(_SEED_SIZE))
            plain_seed(generator, a, version)

        random.Random.seed = seed  # type: ignore[method-assign,assignment]
        for name in ("seed", "setstate"):
            vars(random)[name] = self._noting("random", getattr(shared, name))

    def _noting(self, module: str, set_state: Callable[..., None]) -> Any:
        """Wrap a function that seeds a module's generator, or has it seed itself if given None."""

        @wraps(set_state)
        def noting(*args: Any, **options: Any) -> None:
            set_state(*args, **options)
            given = (*args, *(value for name, value in options.items() if name != "version"))
            if given and given[0] is not None:
                self._seeded.add(module)
            else:
                self._seeded.discard(module)

        return staticmethod(noting)
