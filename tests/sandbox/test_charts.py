"""Charts and printed tables come out as their author meant them."""

import io

import pytest

from sandbox import Limits, Sandbox
from sandbox.embedding import ENDS_SNIPPET, Interface, Suspended
from tests.recording import Recorder, Sessions
from tests.sandbox.test_packages import installed

Image = pytest.importorskip("PIL.Image")

RED, BLUE = (255, 0, 0), (0, 0, 255)
SETUP = """
import matplotlib.pyplot as plt
def red(): plt.bar([0], [1], color="#f00")
def blue(): plt.bar([1], [1], color="#00f")
"""
KILL = "'x' * 10**10"


def colours(data):
    found = Image.open(io.BytesIO(data)).convert("RGB").getcolors(1 << 24)
    return {colour for _, colour in found} & {RED, BLUE}


def shown(result):
    return [colours(image.data) for image in result.images]


@pytest.fixture
async def plots():
    async with Sandbox("python", allow_imports=installed("matplotlib"), setup=SETUP) as box:
        yield box


async def test_each_snippet_starts_with_no_figure_and_shows_what_it_drew(plots):
    assert shown(await plots.run("red()")) == [{RED}]
    result = await plots.run("blue(); plt.savefig('a.png')")
    assert (shown(result), colours(result.files["a.png"])) == ([{BLUE}], {BLUE})
    result = await plots.run("plt.get_fignums()")
    assert (result.value, result.images) == ([], [])


@pytest.mark.parametrize(
    ("snippet", "expected"),
    [
        ("red(); plt.figure(); blue()", [{RED}, {BLUE}]),
        ("red(); plt.show(); blue()", [{RED}, {BLUE}]),
        ("red(); plt.close()", []),
        ("plt.figure(); None", []),
        ("red(); show(plt.gcf())", [{RED}]),
        ("red(); show(plt.gcf()); plt.savefig('a.png')", [{RED}]),
        ("plt.figure(layout='constrained'); red(); plt.gcf()", [{RED}]),
        ("red(); display(plt.gcf()); blue()", [{RED}, {RED, BLUE}]),
        ("red(); 1 / 0", [{RED}]),
        ("red(); exit()", [{RED}]),
        ("import asyncio\nawait asyncio.to_thread(red)", [{RED}]),
    ],
)
async def test_a_figure_is_shown_once_in_each_state(plots, snippet, expected):
    result = await plots.run(snippet)
    assert (shown(result), result.output) == (expected, "")


async def test_a_call_shows_its_figures_and_a_setup_shows_none():
    options = {"allow_imports": installed("matplotlib"), "setup": SETUP + "red()"}
    async with Sandbox("python", **options) as box:
        assert shown(await box.call("blue")) == [{BLUE}]


async def test_a_figure_that_cannot_be_drawn_is_reported_and_the_others_are_shown(plots):
    result = await plots.run("red(); plt.title(r'$\\nothing$'); plt.figure(); blue(); 7")
    assert (result.value, shown(result)) == (7, [{BLUE}])
    assert result.output.count("An open figure was not shown") == 1


async def test_open_figures_past_the_limit_are_counted_and_closed(plots):
    loop = "for n in range(24): plt.figure(figsize=(1, 1)).text(0, 0, n)"
    result = await plots.run(loop)
    assert (result.error, len(result.images)) == (None, 20)
    assert "the limit is 20 images\nThe 3 after it were not shown" in result.output
    assert (await plots.run("plt.get_fignums()")).value == []


@pytest.mark.parametrize(
    ("snippets", "expected"),
    [
        (["red(); plt.show(); plt.savefig('a.png')"], {RED}),
        (["red(); plt.show(); plt.tight_layout(); plt.gcf().savefig('a.png')"], {RED}),
        (["red(); plt.show(); plt.savefig('b.png'); blue(); plt.savefig('a.png')"], {BLUE}),
        (["red(); plt.figure(); blue(); plt.figure(1); plt.show(); plt.savefig('a.png')"], {RED}),
        (["red()", "1", "plt.savefig('a.png')"], {RED}),
        (["red(); plt.show(); plt.figure(); plt.savefig('a.png')"], set()),
    ],
)
async def test_savefig_after_show_saves_that_figure(plots, snippets, expected):
    for snippet in snippets:
        result = await plots.run(snippet)
    assert colours(result.files["a.png"]) == expected


@pytest.mark.parametrize(
    "before", ["", "red(); plt.show(); blue(); plt.close()", "red(); plt.clf()"]
)
async def test_savefig_with_no_figure_is_an_error_and_never_saves_an_older_one(plots, before):
    result = await plots.run(f"{before}\nplt.savefig('a.png')")
    assert "there is no figure to save" in result.error.message
    assert not result.files


@pytest.mark.parametrize("between", ["1", KILL])
async def test_a_figure_in_a_variable_can_still_be_used(plots, between):
    await plots.run("fig, ax = plt.subplots(); red()")
    assert (await plots.run(between)).lost == []
    result = await plots.run("ax.bar([1], [1], color='#00f'); fig.savefig('a.png'); fig.show()")
    assert shown(result) == [colours(result.files["a.png"])] == [{RED, BLUE}]
    assert shown(await plots.run("blue()")) == [{BLUE}]
    assert shown(await plots.run("plt.sca(ax); plt.title('Both'); None")) == [{RED, BLUE}]


async def test_a_replayed_snippet_shows_its_open_figure_before_the_call_that_ends_it():
    options = {"allow_imports": installed("matplotlib"), "setup": SETUP}
    handler = Recorder()
    handler.interface = Interface(handler.interface.functions | {"finish": ENDS_SNIPPET})
    async with Sessions("python") as sessions:
        first = sessions.new(**options)
        with pytest.raises(Suspended):
            await first.run("red(); plt.show(); blue(); ask(1); finish()", handler)
        second = sessions.copy(first, **options)
        assert shown(await second.continue_run(handler)) == [{BLUE}]
        assert shown(await second.run("red()", handler)) == [{RED}]


async def test_display_prints_what_is_no_picture(python):
    assert (await python.run("display('a', [1])")).output == "'a'\n[1]\n"


async def test_each_kind_of_seaborn_chart_is_one_picture():
    charts = [
        "sns.relplot(table, x='a', y='b', col='c')",
        "grid = sns.jointplot(table, x='a', y='b'); plt.close(); grid",
        "show(grid)",
        "display(sns.pairplot(table, vars=['a']))",
        "so.Plot(table, x='a', y='b').add(so.Dot())",
        "so.Plot(table, x='a', y='b').add(so.Dot()).plot()",
    ]
    setup = """
import matplotlib.pyplot as plt, pandas as pd, seaborn as sns, seaborn.objects as so
table = pd.DataFrame({"a": [1, 2, 3, 4], "b": [2, 1, 4, 3], "c": list("xxyy")})
"""
    async with Sandbox("python", allow_imports=installed("seaborn"), setup=setup) as box:
        for chart in charts:
            result = await box.run(chart)
            assert (chart, result.error, len(result.images)) == (chart, None, 1)


async def test_each_way_of_showing_a_plotly_figure_gives_one_new_page():
    ways = ["fig.show()", "fig", "fig.show('browser', width=300); None", "fig.show(); fig"]
    ways += ["display(fig)", "import os; os.mkdir('in'); os.chdir('in'); show(fig)"]
    async with Sandbox("python", allow_imports=installed("plotly")) as box:
        await box.run("import plotly.graph_objects as go; fig = go.Figure(go.Bar(x=['larch']))")
        for number, way in enumerate(ways, 1):
            result, name = await box.run(way), f"figure-{number}.html"
            assert (result.error, list(result.files)) == (None, [name])
            assert result.output == f"The figure was saved as {name}.\n"
            assert b'"larch"' in result.files[name]
            assert b'src="https://cdn.plot.ly' not in result.files[name]


async def test_a_plotly_page_that_does_not_fit_is_an_error_and_leaves_no_part():
    options = {"allow_imports": installed("plotly"), "limits": Limits(disk=2**20)}
    async with Sandbox("python", **options) as box:
        result = await box.run("import plotly.graph_objects as go; go.Figure().show()")
    assert result.error and not result.files


def font_with(name, characters):
    """Build a font in which each of the characters is a triangle of another size."""
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen

    glyphs = {".notdef": TTGlyphPen(None).glyph()}
    for number, character in enumerate(characters, 1):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        pen.lineTo((0, 300 * number))
        pen.lineTo((900, 0))
        pen.closePath()
        glyphs[f"u{ord(character):X}"] = pen.glyph()
    font, file = FontBuilder(1000), io.BytesIO()
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(each): f"u{ord(each):X}" for each in characters})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=900, descent=-100)
    font.setupNameTable({"familyName": name, "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(file)
    return file.getvalue()


@pytest.mark.parametrize("style", ["", "plt.style.use('ggplot'); plt.rc('font', family='serif')"])
async def test_a_font_that_matplotlib_knows_draws_what_the_usual_one_lacks(style):
    packages = installed("matplotlib")
    first, second, other = "\U00030000\U00030001\U00030002"  # Han characters that few fonts have
    files = {"a.ttf": font_with("Oak", first + second), "b.ttf": font_with("Elm", other)}
    setup = f"""
import matplotlib.pyplot as plt
from matplotlib.font_manager import fontManager
fontManager.addfont("a.ttf"); fontManager.addfont("b.ttf")
{style}
"""
    async with Sandbox("python", allow_imports=packages, files=files, setup=setup) as box:
        draw = "plt.bar([label], [1]); plt.title(label, weight='bold'); plt.savefig('a.pdf')"
        results = [await box.run(draw, inputs={"label": f"é {x}{other}"}) for x in (first, second)]
    assert [(each.error, each.output) for each in results] == [(None, "")] * 2
    assert results[0].images != results[1].images


async def test_the_text_around_a_formula_gets_a_font_that_has_it():
    installed("matplotlib")
    files = {"a.ttf": font_with("Oak", "\U00030000$x")}
    code = "fontManager.addfont('a.ttf'); plt.title('\U00030000$x$'); None"
    setup = SETUP + "from matplotlib.font_manager import fontManager"
    async with Sandbox("python", allow_imports=["matplotlib"], files=files, setup=setup) as box:
        result = await box.run(code)
    assert (result.error, result.output, len(result.images)) == (None, "", 1)


async def test_a_missing_font_is_reported_once_in_each_snippet(plots):
    for _ in range(2):
        result = await plots.run("plt.rc('font', family='No Such Font'); red()")
        assert result.output.count("No Such Font") == 1


@pytest.mark.parametrize("earlier", ["", "table.plot(); None"])
async def test_a_snippet_can_be_replayed_although_pandas_loaded_matplotlib_late(earlier):
    installed("matplotlib", "pyarrow")
    async with Sessions("python") as sessions:
        first = sessions.new(dataframes=True)
        await first.run(f"import pandas; table = pandas.Series([1, 2])\n{earlier}", Recorder())
        with pytest.raises(Suspended):
            await first.run("show(table.plot()); ask(1)", Recorder())
        result = await sessions.copy(first, dataframes=True).continue_run(Recorder())
    assert (result.error, result.value) == (None, 1)


@pytest.mark.parametrize(
    ("package", "code"),
    [
        ("pandas", "print(pandas.DataFrame(row))"),
        ("pandas", "display(pandas.DataFrame(row))"),
        ("polars", "print(polars.DataFrame(row))"),
        ("duckdb", "print(duckdb.sql(query))"),
        ("duckdb", "duckdb.sql(query).show()"),
    ],
)
async def test_a_printed_table_has_all_its_columns_on_one_line(package, code):
    row = {f"station_{n}": [9000 + n] for n in range(40)}
    query = "select " + ", ".join(f"{value} as {name}" for name, [value] in row.items())
    async with Sandbox("python", allow_imports=installed(package)) as box:
        result = await box.run(f"import {package}\n{code}", inputs={"row": row, "query": query})
    lines = [line.replace("┆", " ").replace("│", " ").split() for line in result.output.split("\n")]
    assert list(row) in lines
    assert [str(value) for [value] in row.values()] in [line[-40:] for line in lines]
