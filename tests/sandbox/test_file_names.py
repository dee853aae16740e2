"""Lua lists folders, and in both languages a missing file's error names one that looks the same."""

import re
import unicodedata

import pytest

from sandbox import Mount, Sandbox

SUGGESTED = re.compile(r'Did you mean (".*?")\?')


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        (unicodedata.normalize("NFD", "Résumé.txt"), "Résumé.txt"),
        ("Résumé.txt", unicodedata.normalize("NFD", "Résumé.txt")),
        ("Shot 9.41\u202fAM.txt", "Shot 9.41 AM.txt"),
        ("Data/Q1\u20132.CSV", "data/q1-2.csv"),
        ("\u0441at\u200b.txt", "cat.txt"),
    ],
)
async def test_the_name_in_the_error_opens_the_file(language, pick, stored, typed):
    reads = pick(
        ["io.open({}):read('a')", "assert(io.open({})):read('a')", "io.lines({})()"],
        ["open({}).read()", "import os\nname = {}\nos.stat(name) and open(name).read()"],
    )
    async with Sandbox(language, files={stored: b"found"}) as box:
        for read in reads:
            error = (await box.run(read.format(f'"{typed}"'))).error
            (name,) = SUGGESTED.findall(error.message)
            assert name.isascii()
            assert (await box.run(read.format(name))).value == "found"


async def test_an_error_that_is_caught_has_the_name_too(language, pick):
    code = pick(
        "local _, message, code = io.open('A.txt') return {message, code}",
        "try: open('A.txt')\nexcept FileNotFoundError as e: r = [str(e), e.errno]\nr",
    )
    async with Sandbox(language, files={"a.txt": b""}) as box:
        message, number = (await box.run(code)).value
    assert (SUGGESTED.findall(message), number) == (['"a.txt"'], 2)


async def test_a_name_that_looks_different_is_not_suggested(language, pick):
    async with Sandbox(language, files={"a1.txt": b""}) as box:
        error = (await box.run(pick("io.lines('a2.txt')", "open('a2.txt')"))).error
    assert "No such file" in error.message
    assert not SUGGESTED.search(error.message)


async def test_the_name_is_found_in_a_native_librarys_error_and_by_an_absolute_path():
    pytest.importorskip("duckdb")
    async with Sandbox("python", files={"Sales.csv": b"a\n1"}, allow_imports=["duckdb"]) as box:
        query = await box.run("""import duckdb\nduckdb.sql("from read_csv('sales.csv')")""")
        whole = await box.run("import os\nopen(os.path.abspath('sales.csv'))")
    assert SUGGESTED.findall(query.error.message) == ['"Sales.csv"']
    assert SUGGESTED.findall(whole.error.message)[0].endswith('/work/Sales.csv"')


@pytest.mark.parametrize("writable", [False, True])
async def test_lua_lists_a_folder_in_order_and_marks_its_folders(tmp_path, writable):
    for name in ("b.txt", "a/é.txt", "a/Z", "a.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    walk = """
        local function walk(folder)
          for _, name in ipairs(os.listdir(folder)) do
            print(folder .. name)
            if name:sub(-1) == '/' then walk(folder .. name) end
          end
        end
        walk('')"""
    async with Sandbox("lua", files={"m": Mount(tmp_path, writable=writable), "z": b""}) as box:
        listed = (await box.run(walk)).output.split()
    assert listed == ["m/", "m/a/", "m/a/Z", "m/a/é.txt", "m/a.txt", "m/b.txt", "z"]


@pytest.mark.parametrize(
    ("folder", "said"),
    [
        ("'none'", "none: No such file"),
        ("'D'", 'Did you mean "d"'),
        ("'d/f'", "Not a directory"),
        ("'..'", "leaves the working folder"),
        ("'/'", "leaves the working folder"),
        (r"'d\0'", "Invalid argument"),
        ("{}", "string expected, got table"),
    ],
)
async def test_lua_says_why_it_cannot_list_a_folder(folder, said):
    async with Sandbox("lua", files={"d/f": b""}) as box:
        assert said in (await box.run(f"assert(os.listdir({folder}))")).error.message
