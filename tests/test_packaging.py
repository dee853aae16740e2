"""An installed copy works away from the checkout. It uses this environment's dependencies."""

import os
import shutil
import subprocess
import sys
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
