import json

import pytest

from orchestrator._records.text import as_exact_json, as_json
from tests.call_counts import counting_calls

ITEMS = [1, 2.5, None, "é", "x" * 600, {"id": 1, "tags": ["a"]}, [[]], list(range(70))]


@pytest.mark.parametrize("length", [0, 1, 49, 50, 51, 101])
def test_a_list_of_any_length_is_written_as_json_writes_it(length):
    for data in [*([item] * length for item in ITEMS), (ITEMS * 13)[:length]]:
        assert as_json(data) == as_exact_json(data) == json.dumps(data, ensure_ascii=False)


def test_an_item_that_json_lacks_is_written_as_text_among_the_others():
    data = [0] * 60 + [b"\xff", float("nan"), (1,), {2: 3}]
    assert json.loads(as_exact_json(data)) == [0] * 60 + ["base64:/w==", "nan", [1], {"2": 3}]


def test_a_list_that_holds_itself_is_cut_off():
    data = [1]
    data.append(data)
    assert '"..."' in as_exact_json(data)


def test_a_long_list_takes_less_than_one_call_for_each_number():
    with counting_calls() as counted:
        as_json([1] * 10_000)
    assert counted.calls < 10_000
