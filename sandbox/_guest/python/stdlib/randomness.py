"""Makes random bytes, seeds and the process's id come from the tape."""

import importlib
import operator
import os
import random
import sys
import uuid
from array import array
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
        self._seed = b""
        self._seed_numpy: Callable[[list[int]], None] | None = None
        self._after_seeding: dict[str, list[Any]] = {}
        """The state that `_seed` gave each generator. While that lasts, the seed is all to save."""
        functions: dict[str, Callable[..., Any]] = {
            "urandom": self._random_bytes_function(),
            "getpid": lambda: tape.process_id(),
        }
        if hasattr(os, "getrandom"):
            functions["getrandom"] = lambda size, flags=0: functions["urandom"](size)
        replace_functions(os, functions)
        self._seed_random, self._generator = random.seed, vars(random)["_inst"]
        self._watch_random()
        # Without these, `uuid1` uses `time` and a random node, and not the machine's own.
        vars(uuid).update(_generate_time_safe=None, _GETTERS=[])

    def watch_packages(self) -> None:
        """Call this once the allowed packages are loaded."""
        if "numpy" in sys.modules:
            names = vars(importlib.import_module("numpy.random"))
            self._seed_numpy, self._numpy_generator = names["seed"], names["mtrand"]._rand
            for name in names.keys() & {"seed", "set_state", "set_bit_generator"}:
                names[name] = self._noting("numpy", names[name])
        self._seeded.clear()

    def reseed(self, seed: bytes) -> None:
        self._seed = seed
        if "random" not in self._seeded:
            self._seed_random(int.from_bytes(seed))
        if self._seed_numpy and "numpy" not in self._seeded:
            # The two generators use one algorithm, so the extra word keeps their numbers apart.
            self._seed_numpy([*memoryview(seed).cast("I"), 1])
        self._after_seeding = {k: v for k, v in self._states().items() if k not in self._seeded}

    def begin_run(self) -> None:
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["_name_sequence"] = None  # it has a generator of its own

    def save(self, *, may_have_drawn: bool) -> tuple[list[Any], list[str]]:
        """Return the state of the generators as plain data, and the name of any that is lost."""
        states = self._states() if may_have_drawn or self._seed_numpy else {}
        changed = {k: state for k, state in states.items() if state != self._after_seeding.get(k)}
        packed = {k: [array("I", words).tobytes(), *rest] for k, (words, *rest) in changed.items()}
        # Only numpy's usual algorithm is saved, and a snippet can choose another.
        lost = ["numpy.random"] if self._seed_numpy and "numpy" not in states else []
        return [self._seed, sorted(self._seeded), packed], lost

    def restore(self, saved: list[Any]) -> None:
        seed, seeded, states = saved
        self._seeded = set()
        self.reseed(seed)
        self._seeded = set(seeded)
        if state := states.get("random"):
            self._generator.setstate((random.Random.VERSION, tuple(array("I", state[0])), state[1]))
        if self._seed_numpy and (state := states.get("numpy")):
            self._numpy_generator.set_state(("MT19937", array("I", state[0]), *state[1:]))

    def _states(self) -> dict[str, list[Any]]:
        states = {"random": list(self._generator.getstate()[1:])}
        state = self._numpy_generator.get_state(legacy=False) if self._seed_numpy else {}
        if state.get("bit_generator") == "MT19937":
            words, position = state["state"]["key"].tobytes(), state["state"]["pos"]
            states["numpy"] = [words, position, state["has_gauss"], state["gauss"]]
        return states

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
