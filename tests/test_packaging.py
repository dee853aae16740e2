"""An installed copy works away from the checkout. It uses this environment's dependencies."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    for package in ("orchestrator", "sandbox"):
        shutil.copytree(ROOT / package, source / package)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    return source


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [wheel, git_url])
def test_an_installed_copy_runs_an_example_and_the_command(packaged, source, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, packaged(source))
    shutil.rmtree(source)
    shutil.copy(ROOT / "examples" / "long_lived.py", tmp_path)
    (tmp_path / "sum.py").write_text("20 + 22")
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import orchestrator, sandbox; print(orchestrator.__file__, sandbox.__file__)"
    assert run(sys.executable, "-c", where, **away).count(str(site)) == 2
    scripts = Path("orchestrator", "_notebook", "static")
    assert {file.name for file in (site / scripts).iterdir()} == {
        file.name for file in (ROOT / scripts).iterdir()
    }
    assert "build the shelf" in run(sys.executable, "long_lived.py", **away)
    command = [site / "bin" / "orchestrator", "eval", "sum.py", "--store", "sqlite:///agents.db"]
    assert run(*command, **away) == "42\n"


TOO_OLD = {
    "pandas": ("data", "Sandbox('python', dataframes=True)"),
    "numpy": ("data", "Sandbox('python', dataframes=True)"),
    "pyarrow": ("data", "run(Lead, 'x', model='test', language='python', dataframes=True)"),
    "mcp": ("mcp", "import orchestrator.mcp"),
    "sqlalchemy": ("store", "Orchestrator(store='sqlite:///agents.db')"),
    "psycopg": ("postgres", "Orchestrator(store='postgresql://unused/unused')"),
    "temporalio": ("temporal", "Orchestrator(store='sqlite:///agents.db', temporal='unused:1')"),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    run(*PIP, "install", *OFFLINE, "--target", site, ROOT)
    return site


def error_with(package, version, code, site, folder):
    """Run code where a package's metadata gives that version, and return the last error line."""
    (metadata := folder / f"{package}-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    start = (
        "from orchestrator import Agent, Orchestrator, run; from sandbox import Sandbox\n"
        "Lead = Agent.define('Lead', 'You lead.')\n"
    )
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{site}"}
    command = [sys.executable, "-c", start + code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.stderr.strip().rpartition("\n")[2]


def lowest(package, extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    return re.search(rf"(?i){package}(?:\[\w+\])?>=([\d.]+)", " ".join(extras[extra]))[1]


@pytest.mark.parametrize("package", TOO_OLD)
def test_a_library_that_is_too_old_is_named_with_both_versions(package, site, tmp_path):
    extra, code = TOO_OLD[package]
    error = error_with(package, "0.10.1", code, site, tmp_path)
    assert f"needs {package} {lowest(package, extra)} or later, and 0.10.1 is installed" in error
    assert f'"{extra}" extra' in error


def test_a_providers_library_has_the_bound_that_pydantic_ai_gives_it(site, tmp_path):
    error = error_with("openai", "1.0.0", "run(Lead, 'x', model='openai:any')", site, tmp_path)
    assert re.search(r"needs openai [\d.]+ or later, and 1\.0\.0 is installed", error)


@pytest.mark.parametrize("version", ["{}", "{}.0+local", "100.0.0rc1"])
def test_a_library_at_its_bound_or_past_it_is_accepted(version, site, tmp_path):
    version = version.format(lowest("pyarrow", "data"))
    assert error_with("pyarrow", version, TOO_OLD["pandas"][1], site, tmp_path) == ""
