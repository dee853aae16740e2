import pytest

from tests.fuzz.properties import all_properties


@pytest.mark.parametrize("statement", all_properties(), ids=lambda each: each.name)
def test_a_property_holds(statement):
    statement.check(with_seed=20261226)
