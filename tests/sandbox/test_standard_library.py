"""A Python snippet has the standard library, like a script with no arguments, input or files."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import Limits, Sandbox
from sandbox._wire.messages import ReadFile, frame
from tests.processes import guests, no_guests

SCRIPTS = (Path(__file__).parent / "corpus" / "scripts.txt").read_text().split("\n---\n")


@pytest.mark.parametrize("code", SCRIPTS, ids=lambda code: code.partition("\n")[0].strip("# "))
@pytest.mark.parametrize("files", [None, {}], ids=["no files", "a folder"])
async def test_a_script_prints_what_it_prints_in_the_plain_interpreter(code, files, tmp_path):
    (tmp_path / "script.py").write_text(code, encoding="utf-8")
    plain = subprocess.check_output(
        [sys.executable, "-I", "-S", "-u", "-X", "utf8", "script.py"],
        cwd=tmp_path,
        env={},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    async with Sandbox("python", files=files) as box:
        result = await box.run(code)
    assert plain
    assert (result.error, result.output) == (None, plain)


async def test_every_public_standard_module_is_imported_or_refused_with_a_reason(python):
    names = sorted(name for name in sys.stdlib_module_names if not name.startswith("_"))
    code = """
import importlib, warnings
warnings.simplefilter("ignore")
failed = {}
for name in names:
    try:
        importlib.import_module(name)
    except Exception as error:
        if "cannot be imported in the sandbox" not in str(error):
            failed[name] = repr(error)
failed
"""
    failed = (await python.run(code, inputs={"names": names})).value
    only_for_windows = {"msilib", "msvcrt", "nt", "winreg", "winsound"}
    assert {name: failed[name] for name in failed.keys() - only_for_windows} == {}


@pytest.mark.parametrize(
    "code",
    [
        "open('a.txt', 'w')",
        "import os; os.listdir()",
        "import os; os.makedirs('a/b', exist_ok=True)",
        "import os; os.path.exists('/')",
        "import os; list(map(os.path.isdir, ['/']))",
        "import os; os.path.getsize('a.txt')",
        "import os; os.access('/', os.R_OK)",
        "import os; list(os.walk('.'))",
        "from pathlib import Path; Path('a.txt').read_text()",
        "from pathlib import Path; Path('a.txt').exists()",
        "from pathlib import Path; list(Path().glob('*'))",
        "from pathlib import Path; list(Path().iterdir())",
        "from glob import glob; glob('*')",
        "import tempfile; tempfile.NamedTemporaryFile()",
        "import tempfile; tempfile.mkdtemp()",
        "import shutil; shutil.copy('a', 'b')",
        "import shutil; shutil.rmtree('a', ignore_errors=True)",
        "import zipfile; zipfile.ZipFile('a.zip', 'w')",
        "import zipfile; zipfile.is_zipfile('a.zip')",
        "import gzip; gzip.open('a.gz')",
        "import sqlite3; sqlite3.connect('a.db')",
        "import logging; logging.basicConfig(filename='a.log')",
        "import configparser; configparser.ConfigParser().read('a.ini')",
        "import io; io.FileIO('a.txt')",
        "import linecache; linecache.getline('a.txt', 1)",
    ],
)
async def test_what_needs_a_file_fails_and_says_how_to_get_files(python, code):
    assert "files=" in (await python.run(code)).error.message


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; os.system('true')", "cannot start or signal a process"),
        ("import os; os.popen('true')", "cannot start or signal a process"),
        ("import os; os.getuid()", "cannot see the machine's users"),
        ("import signal; signal.alarm(1)", "gets no signals"),
        ("import threading; threading.Timer(0, print).start()", "cannot start a thread"),
        ("import os, time; os.environ['TZ'] = 'Asia/Tokyo'; time.tzset()", "zoneinfo"),
        ("import os; os.pipe()", "does not allow this system call"),
    ],
)
async def test_what_needs_the_rest_of_the_outside_fails_and_says_why(python, code, reason):
    assert reason in (await python.run(code)).error.message


async def test_a_missing_outside_can_be_caught_as_an_os_error(python):
    assert (await python.run("try: open('a')\nexcept OSError as e: n = e.errno\nn")).value == 1


async def test_without_the_kernel_layer_ordinary_code_still_leaves_files_alone(tmp_path):
    (tmp_path / "kept").write_text("text")
    async with Sandbox("python", isolation="process") as box:
        await box.run("import logging, pathlib, shutil", inputs={"folder": tmp_path})
        for code in (
            "shutil.rmtree(folder)",
            "pathlib.Path(folder, 'kept').unlink()",
            "logging.FileHandler(folder + '/new')",
        ):
            assert (await box.run(code)).error.kind == "refused"
    assert [file.name for file in tmp_path.iterdir()] == ["kept"]


async def test_a_snippet_has_no_environment_and_does_not_learn_the_machines_name(python):
    result = await python.run("import os, platform; dict(os.environ), platform.node()")
    assert result.value == [{}, "sandbox"]


async def test_doctest_reports_a_failure_with_its_line(python):
    code = '''
def double(n):
    """
    >>> double(2)
    5
    """
    return 2 * n

if __name__ == "__main__":
    import doctest
    doctest.testmod()
'''
    output = (await python.run(code)).output
    assert 'File "<snippet 1>", line 4, in __main__.double' in output
    assert "Expected:\n    5\nGot:\n    4\n" in output


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit()", None),
        ("exit(0)", None),
        ("sys.exit(3)", "SystemExit: 3"),
        ("quit('no rows')", "SystemExit: no rows"),
    ],
)
async def test_exiting_ends_the_snippet_and_keeps_its_variables(python, code, message):
    result = await python.run(f"import sys; n = 1; {code}; n = 2")
    assert (result.error and result.error.message) == message
    assert (await python.run("n, sys.stdin.read()")).value == [1, ""]


async def test_closing_standard_output_does_not_silence_later_snippets(python):
    await python.run("import sys\nwith sys.stdout: pass")
    assert (await python.run("print('heard')")).output == "heard\n"


async def test_a_low_recursion_limit_or_a_tracer_does_not_break_the_sandbox(python):
    await python.run("import sys; sys.setrecursionlimit(20); sys.settrace(lambda *_: None)")
    result = await python.run(f"x = {'[' * 50}{']' * 50}; sys.getrecursionlimit(), sys.gettrace()")
    assert (result.value, result.error) == ([20, None], None)


async def test_the_source_of_a_function_from_an_earlier_snippet_can_be_read(python):
    await python.run("def f():\n    return 1")
    result = await python.run("import inspect; inspect.getsource(f)")
    assert result.value == "def f():\n    return 1\n"


async def test_the_source_of_many_snippets_does_not_fill_the_memory():
    async with Sandbox("python", limits=Limits(memory=16 * 2**20)) as box:
        for _ in range(100):
            assert (await box.run("#" * 250_000)).error is None


async def test_a_module_is_loaded_only_by_the_sandbox_that_imports_it(python):
    code = "import sys; sorted({'argparse', 'doctest', 'sqlite3', 'unittest'} & {*sys.modules})"
    assert (await python.run(f"import doctest, sqlite3\n{code}")).value == [
        *("argparse", "doctest", "sqlite3", "unittest")
    ]
    async with Sandbox("python") as other:
        assert (await other.run(code)).value == []


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("import email; email.utils.parseaddr('Ada <ada@example.com>')[0]", "Ada"),
        ("import html; html.parser.HTMLParser.__name__", "HTMLParser"),
        ("import xml; xml.etree.ElementTree.fromstring('<a>text</a>').text", "text"),
        ("import urllib; urllib.parse.quote('a b')", "a%20b"),
    ],
)
async def test_importing_a_package_is_enough_to_use_its_best_known_part(python, code, value):
    assert (await python.run(code)).value == value


async def test_every_time_zone_can_be_used(python):
    code = """
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones
{name: datetime(2060, 7, 1, tzinfo=ZoneInfo(name)).strftime("%z") for name in available_timezones()}
"""
    offsets = (await python.run(code)).value
    assert len(offsets) > 500
    assert (offsets["Asia/Kolkata"], offsets["Europe/London"]) == ("+0530", "+0100")


async def test_importing_a_module_opens_no_file_in_the_guest():
    await no_guests()
    async with Sandbox("python") as box:
        result = await box.run("import doctest, io; io.FileIO(doctest.__file__)")
        assert result.error.message.startswith("PermissionError")
        assert [process.num_fds() for process in guests()] == [4]


ASK = """
import os, time
def read(size):
    data = b""
    while len(data) < size:
        data += os.read(63, size - len(data))
    return data
os.write(63, request)
len(read(int.from_bytes(read(4))))
"""


async def test_the_host_hands_out_the_standard_library_and_no_other_file(tmp_path):
    (tmp_path / "secret.py").write_text("#" * 1000)
    secret = tmp_path / "secret.py"
    library = Path(os.__file__).parent
    relative = os.path.relpath(secret, library / "json")
    inside = ["", "json", "json/\0.py", f"json/{'a' * 5000}.py", "json/nothing.py", "LICENSE.txt"]
    inside += [f"json/{relative}", f"json/{secret}", "site-packages/pip/__init__.py"]
    async with Sandbox("python", allow_imports=["os"]) as box:

        async def size_of_reply(path, piece=0):
            request = frame(ReadFile(str(path), piece))
            return (await box.run(ASK, inputs={"request": request})).value

        assert await size_of_reply(library / "json/tool.py") > 1000
        assert await size_of_reply(library / "json/tool.py", 2**63 - 1) < 100
        for path in (secret, pytest.__file__, "", "os.py", *(f"{library}/{n}" for n in inside)):
            assert await size_of_reply(path) < 50, path


async def test_a_guest_that_asks_for_modules_and_never_reads_them_ends_at_its_deadline():
    async with Sandbox("python", allow_imports=["os"], limits=Limits(timeout=0.3)) as box:
        code = "import os\nwhile True: os.write(63, request)"
        result = await box.run(code, inputs={"request": frame(ReadFile(argparse.__file__))})
    assert result.error.kind == "timeout"
