"""A program that uses no store neither loads nor needs the database libraries."""

import subprocess
import sys

import pytest

LIBRARIES = {"sqlalchemy", "alembic", "psycopg", "temporalio", "sqlite3"}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_run_in_memory_loads_no_database_library():
    done = python(
        "import sys, orchestrator, orchestrator._cli.commands\n"
        "from tests.agents import agent\n"
        "print(orchestrator.run(agent('Lead', 'Hi.'), 'x').value)\n"
        f"print(sys.modules.keys() & {LIBRARIES})"
    )
    assert done.stdout == "Hi.\nset()\n"


def test_a_run_without_a_json_schema_does_not_load_jsonschema():
    """Where Jupyter is installed, that import takes over a second."""
    done = python(
        "import sys, orchestrator, orchestrator._cli.commands\n"
        "from tests.agents import agent\n"
        "print(orchestrator.run(agent('Lead', 'Hi.'), 'x').value, 'jsonschema' in sys.modules)"
    )
    assert done.stdout == "Hi. False\n"


@pytest.mark.parametrize(
    ("missing", "arguments", "extra"),
    [
        ("sqlalchemy", "store='sqlite:///unused.db'", "store"),
        ("psycopg", "store='postgresql://unused/unused'", "postgres"),
        ("temporalio", "store='sqlite:///unused.db', temporal='unused:1'", "temporal"),
    ],
)
def test_a_missing_extra_is_named(missing, arguments, extra):
    hide = f"import sys; sys.modules['{missing}'] = None"
    done = python(f"{hide}; from orchestrator import Orchestrator; Orchestrator({arguments})")
    assert f'Install this package\'s "{extra}" extra' in done.stderr.splitlines()[-1]
