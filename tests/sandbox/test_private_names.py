"""Each private name of a dependency that the sandbox uses is there, and does what we use it for."""

import importlib
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, TypeAdapter

from sandbox._host.values import core_schemas
from sandbox._wire.dataframes import pandas_internals


class Point(BaseModel):
    x: int


def test_pydantic_marks_its_own_classes():
    assert core_schemas.has_fields(Point)
    assert not core_schemas.has_fields(dataclass(type("Plain", (), {})))


def test_pydantic_can_be_made_to_use_a_rewritten_schema():
    def doubled(node, _):
        serializer = {"type": "function-plain", "function": lambda x: 2 * x}
        return {"type": "any", "serialization": serializer} if node["type"] == "int" else node

    schema = core_schemas.rewrite(TypeAdapter(Point).core_schema, doubled)
    assert core_schemas.validator_of(schema).validate_python({"x": "text"}).x == "text"
    assert core_schemas.serializer_of(schema).to_python(Point(x=2)) == {"x": 4}


def test_pandas_has_the_blocks_and_their_sharers():
    pd = pytest.importorskip("pandas")
    series = pd.Series([1, 2])
    block, _ = pandas_internals.parts_of_manager(series._mgr)
    again = pandas_internals.block_from(*pandas_internals.parts_of_block(block))
    assert again.values is block.values and again.refs is block.refs
    for value, (module, name) in [
        (block, pandas_internals.BLOCK),
        (block.refs, pandas_internals.SHARERS),
        (series._mgr, pandas_internals.SERIES_MANAGER),
    ]:
        assert isinstance(value, getattr(importlib.import_module(module), name))
    assert pandas_internals.sharers_of(pd.Index(series)) is block.refs
    pandas_internals.set_sharers(index := pd.Index([3]), block.refs)
    assert pandas_internals.sharers_of(index) is block.refs


def test_pandas_has_the_short_cuts_to_its_arrays():
    pd = pytest.importorskip("pandas")
    [array] = pandas_internals.arrays_of(pd.DataFrame({"a": [1], "b": [2]}))
    assert array.tolist() == [[1], [2]]
    values, mask = pandas_internals.values_and_mask(pd.array([1, None]))
    assert (values[0], mask.tolist()) == (1, [False, True])
    pandas_internals.set_frequency(index := pd.DatetimeIndex(["2020-01-01"]), pd.offsets.Day())
    assert index.freqstr == "D"
    dtype = pandas_internals.unchecked_categories(pd.Index([2, 1]), True)
    assert dtype == pd.CategoricalDtype([2, 1], ordered=True)


def test_matplotlib_finds_fonts_and_lays_out_text_and_pandas_has_its_module_for_plots():
    pytest.importorskip("pandas")
    pytest.importorskip("matplotlib")
    fonts = importlib.import_module("matplotlib.font_manager")
    assert fonts.fontManager._find_fonts_by_props(fonts.FontProperties())[0].face_index == 0
    text = importlib.import_module("matplotlib.text").Text()
    assert callable(text._get_layout) and text._preprocess_math("$x$") == ("$x$", True)
    assert importlib.util.find_spec(pandas_internals.PLOTTING_MODULE)


def test_numpy_has_its_shared_generator():
    np = pytest.importorskip("numpy")
    assert isinstance(np.random.mtrand._rand, np.random.RandomState)
