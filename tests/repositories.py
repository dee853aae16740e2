"""Makes and reads the folders that tests mount, and applies patches to them with git."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Link(NamedTuple):
    target: str


class Executable(NamedTuple):
    data: bytes


def make_tree(top, files):
    top.mkdir(exist_ok=True)
    for name, content in files.items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            path.symlink_to(content.target)
        elif isinstance(content, Executable):
            path.write_bytes(content.data)
            path.chmod(0o755)
        else:
            path.write_bytes(content)
    return top


def read_tree(top):
    """The inverse of `make_tree`."""
    found = {}
    for path in top.rglob("*"):
        name = str(path.relative_to(top))
        if path.is_symlink():
            found[name] = Link(os.readlink(path))  # noqa: PTH115  (`Path` would tidy it)
        elif path.is_file():
            data = path.read_bytes()
            found[name] = Executable(data) if path.stat().st_mode & 0o100 else data
    return found


def patched_by_git(top, patch):
    """Return what `git apply` makes of a copy of a folder."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(top, Path(scratch, "copy"), symlinks=True)
        environment = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": scratch}
        command = ["git", "apply", "--allow-empty", "-"]
        git = subprocess.run(
            command, input=patch.encode(), cwd=copy, env=environment, capture_output=True
        )
        assert git.returncode == 0, git.stderr.decode(errors="replace") + patch
        return read_tree(copy)
