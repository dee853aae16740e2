import ast
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def test_no_test_folder_shadows_the_package_that_it_is_named_after():
    """A script in tests/, or a `python -m` run from there, has tests/ first on its path.

    Python prefers a real package to a folder without `__init__.py`, wherever each is on the path.
    """
    program = """
from importlib.util import find_spec
for name in ("mcp", "sandbox"):
    print(find_spec(name).origin)
"""
    command = [sys.executable, "-c", program]
    origins = [*map(Path, subprocess.check_output(command, cwd=TESTS, text=True).splitlines())]
    assert [origin.name for origin in origins] == ["__init__.py"] * 2
    assert not any(origin.is_relative_to(TESTS) for origin in origins)


def test_each_folder_of_the_source_is_small_and_says_what_belongs_there():
    packages = [TESTS.parent / "orchestrator", TESTS.parent / "sandbox"]
    for init in (each for package in packages for each in package.rglob("__init__.py")):
        sources = [file for file in init.parent.iterdir() if file.suffix in (".py", ".lua")]
        assert len(sources) <= 20, init.parent
        assert ast.get_docstring(ast.parse(init.read_text())), init
