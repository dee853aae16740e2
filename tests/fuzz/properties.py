"""A property is a statement that holds for any input. The quick tests and the fuzzer share them."""

from collections.abc import Callable
from dataclasses import dataclass

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st


@dataclass
class Property:
    function: Callable
    strategies: tuple
    examples: int
    """How many inputs one check generates. It should take a second or two."""

    @property
    def name(self):
        return f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"

    def check(self, with_seed):
        # Hypothesis keeps its settings on the function, so each check needs a new one.
        @seed(with_seed)
        @settings(
            max_examples=self.examples,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(arguments=st.tuples(*self.strategies))
        def holds(arguments):
            self.function(*arguments)

        holds()


def for_all(*strategies, examples):
    return lambda function: Property(function, strategies, examples)


def all_properties():
    from tests.fuzz import (
        exposure,
        fences,
        frames,
        lua_json,
        lua_tables,
        patches,
        schemas,
        snapshots,
        values,
    )

    modules = (fences, frames, lua_json, lua_tables, patches, schemas, snapshots, values, exposure)
    return [each for m in modules for each in vars(m).values() if isinstance(each, Property)]
