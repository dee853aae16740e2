"""The options on a magic's line, and those that are set for the whole notebook."""

import pytest

from tests.notebook import shared_kernel

kernel = shared_kernel.kernel


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("%%lua --model 'abc", "--model: a quote is not closed"),
        ('%%lua --reset --model="a b', "--model: a quote is not closed"),
        ("%%agent 'Writer", "%%agent: a quote is not closed"),
        ("%%lua --timeout 0", "--timeout: give a number of seconds greater than 0, not '0'"),
        ("%%lua --timeout nan", "--timeout: "),
        ("%%lua --timeout soon", "--timeout: "),
        ("%%lua --timeout", "--timeout: expected one argument"),
        ("%%lua --timout 1", "%%lua has no option --timout. Did you mean '--timeout'?"),
        ("%%lua --output x", "%%lua has no option --output. To copy variables in and out, use -i"),
        ("%%lua --timezone Tokyo", "--timezone: 'Tokyo' is not the IANA name of a time zone"),
        ("%%lua -i a b", "%%lua does not expect 'b'"),
        ("%%lua -o 1x", "-o: '1x' is not a variable's name"),
        ("%%lua -i nothing", "-i nothing: 'nothing' is not defined"),
        ("%%lua -i number,anyio", "-i anyio: a value of type module is not plain data"),
        ("%%lua --agent Nobody", "--agent Nobody: 'Nobody' is not defined"),
        ("%%lua --agent number", "--agent number: "),
        ("%%lua --dataframes", "--dataframes is only for Python: use %%pysandbox"),
        ("%%lua --sandbox-memory 1GB", "--sandbox-memory: give a number of megabytes"),
        ("%%lua --file missing.csv", "--file: there is no file or folder 'missing.csv'"),
        ("%%lua --file pipe", "--file pipe: pipe is not a regular file"),
        ("%%lua --file a/x --file b/x", "--file a/x and --file b/x would both be named 'x'"),
        ("%%lua --mount a/x", "--mount: there is no folder 'a/x'"),
        ("%%lua --out a/x/y", "--out: 'a/x/y' cannot be a folder"),
        ("%%pysandbox --import not_there", "--import: 'not_there' is not installed"),
        ("%%pysandbox --import a-b", "--import: 'a-b' is not a module's name"),
        ("%%agent", "%%agent needs the name of an agent"),
        ("%%agent Writer --import json", "--import is only for Python: give Helper language="),
        ("%%agent Writer --model nobody:nothing", "--model nobody:nothing: "),
        ("%%agent Writer -i anyio", "-i anyio: a value of type module"),
        ("%%agent Talker -i anyio", "-i anyio: a value of type module"),
        ("%%agent Talker --file a/x", "--file a/x: Helper runs no code"),
    ],
)
def test_a_bad_option_gives_one_line_that_names_it(kernel, mistakes, line, start):
    told = kernel.run(f"{line}\n1")
    assert kernel.failed and told.startswith(start) and "\n" not in told
    assert kernel.printed == ""


@pytest.fixture(scope="module")
def mistakes(kernel):
    kernel.run("number, Writer, Talker = 1, agent('hi'), agent('hi', language=None)")
    kernel.run("import os; os.mkfifo('pipe')")
    for name in "ab":
        (kernel.folder / name).mkdir()
        (kernel.folder / name / "x").touch()


def test_a_mount_can_be_read_in_later_cells_and_not_written(kernel):
    (kernel.folder / "lake").mkdir()
    (kernel.folder / "lake" / "n.txt").write_text("41")
    assert kernel.run("%%pysandbox --mount lake\nint(open('lake/n.txt').read())") == "41"
    assert kernel.run("%%pysandbox\nint(open('lake/n.txt').read()) + 1") == "42"
    kernel.run("%%pysandbox --mount lake\nopen('lake/n.txt', 'w')")
    assert kernel.failed and (kernel.folder / "lake" / "n.txt").read_text() == "41"


def test_the_short_forms_of_the_first_options_still_work(kernel):
    kernel.run("A = agent()")
    assert kernel.run("%%lua --a A --t inf --mod test --r\n1") == "1"


def test_a_time_zone_lasts_until_a_reset_and_changing_it_keeps_the_variables(kernel):
    kernel.run("%%lua --reset\nat = 0")
    assert "+0900" in kernel.run("%%lua --timezone Asia/Tokyo\nos.date('%z', at + 0)")
    assert "+0900" in kernel.run("%%lua\nos.date('%z')")
    assert "+0000" in kernel.run("%%lua --reset\nos.date('%z')")


def test_options_can_be_set_once_for_the_notebook(kernel):
    try:
        kernel.run(
            "%config OrchestratorMagics.dataframes = True\n"
            "%config OrchestratorMagics.imports = ['socket']\n"
            "%config OrchestratorMagics.timeout = 0.5\n"
            "f = pd.DataFrame({'n': [1, 2]})"
        )
        code = "import socket\nint(f.n.sum())"
        assert kernel.run(f"%%pysandbox --reset --timeout 30 -i f\n{code}") == "3"
        assert kernel.run("%%lua --timeout 30 -i f\nf[2].n") == "2"
        kernel.run("%config OrchestratorMagics.timeout = 0")
        assert "OrchestratorMagics.timeout: give a number of seconds" in kernel.printed
        kernel.run("%reload_ext orchestrator")
        assert "timeout of 0.5 s" in kernel.run("%%lua\nwhile true do end")
    finally:
        kernel.run(
            "%config OrchestratorMagics.dataframes = False\n"
            "%config OrchestratorMagics.imports = []\n"
            "%config OrchestratorMagics.timeout = None"
        )
    assert "cannot be imported" in kernel.run("%%pysandbox --reset\nimport socket")


@pytest.mark.parametrize(
    ("cell", "option"),
    [
        ("%%lua --timeout 0.1\nwhile true do end", "such as --timeout"),
        ("%%lua --reset\nio.open('sales.csv')", "Add --file PATH"),
        ("%%lua --reset --out made\nassert(io.open('sales.csv'))", "add --file PATH"),
        ("%%pysandbox --reset\nopen('sales.csv')", "Add --file PATH"),
        ("%%pysandbox --dataframes\nimport pandas\npandas.read_csv('x.csv')", "add --file PATH"),
    ],
)
def test_an_error_names_the_option_that_it_needs(kernel, cell, option):
    told = kernel.run(cell)
    assert option in told.splitlines()[-1] and "files=" not in told


def test_running_out_of_memory_names_the_option_that_gives_more(kernel):
    code = "len(bytes(100 * 2**20))"
    told = kernel.run(f"%%pysandbox --reset --sandbox-memory 64\n{code}")
    assert told.startswith("memory: ") and "--sandbox-memory" in told
    assert kernel.run(f"%%pysandbox --sandbox-memory 200\n{code}") == "104857600"


def test_an_error_that_no_option_would_change_names_none(kernel):
    kernel.run("def load(): open('on the host.csv')\nA = agent(tools=[load])")
    told = kernel.run("%%pysandbox --reset --agent A\nload()")
    assert told.endswith("No such file or directory: 'on the host.csv'")
