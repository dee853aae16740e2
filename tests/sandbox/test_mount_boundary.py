"""The kernel enforces read-only and `exclude` against code that knows a mount's real path."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest

from orchestrator._cli.doctor import examine_mount, made_targets
from sandbox import Mount, Sandbox
from tests.processes import SPIN
from tests.repositories import Link, make_tree, read_tree

SETUP = """
import ctypes, mmap, os
def c(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) == -1:
        raise OSError(ctypes.get_errno(), name)
"""
CHANGES = [
    "os.open(top + '/d/a', os.O_WRONLY)",
    "os.open(top + '/d/a', os.O_RDONLY | os.O_TRUNC)",
    "c('open', top.encode() + b'/d/a', os.O_RDWR)",
    "os.open(top + '/d/new', os.O_CREAT)",
    "os.truncate(top + '/d/a', 0)",
    "os.unlink(top + '/d/a')",
    "os.mkdir(top + '/new')",
    "os.rmdir(top + '/empty')",
    "os.rename(top + '/d', top + '/e')",
    "os.rename('own', top + '/d/a')",
    "os.link(top + '/d/a', 'link')",
    "c('chmod', top.encode() + b'/d/a', 0o777)",
    "c('chmod', top.encode(), 0o777)",
    "c('utimes', top.encode() + b'/d/a', None)",
    "mmap.mmap(os.open(top + '/d/a', os.O_RDONLY), 0)",
]


@pytest.fixture
def top(tmp_path):
    make_tree(tmp_path, {"outside/a": b"secret"})
    hidden = {"d/.env": b"secret", "keys/k": b"secret", "to-key": Link("keys/k")}
    top = make_tree(tmp_path / "top", {"d/a": b"a", "out": Link("../outside"), **hidden})
    (top / "empty").mkdir()
    return top


@asynccontextmanager
async def unguarded(top, **options):
    files, modules = {"m": Mount(top, **options), "own": b""}, ["ctypes", "mmap", "os"]
    async with Sandbox("python", allow_imports=modules, files=files, setup=SETUP) as box:
        await box.run("", inputs={"real": top})
        yield box


async def assert_refused(box, attempts):
    for attempt in attempts:
        assert "PermissionError" in str((await box.run(attempt)).error), attempt


def reading(*names):
    return [f"c('open', real.encode() + b'/{name}', 0)" for name in names]


@pytest.mark.parametrize(
    "options", [{}, {"exclude": [".env"]}, {"writable": True}], ids=["whole", "exclude", "writable"]
)
async def test_nothing_changes_the_original_or_leads_out_of_it(top, options):
    before = read_tree(top.parent)
    async with unguarded(top, **options) as box:
        for path in ["real"] if options.get("writable") else ["real", "'m'"]:
            await assert_refused(box, [f"top = {path}; {change}" for change in CHANGES])
        await assert_refused(box, [*reading("out/a", "../outside/a"), "os.listdir(real + '/..')"])
    assert read_tree(top.parent) == before


@pytest.mark.parametrize("writable", [False, True], ids=["read-only", "writable"])
async def test_what_is_excluded_cannot_be_read_even_if_it_is_made_later(top, writable):
    async with unguarded(top, writable=writable, exclude=[".env", "keys"]) as box:
        make_tree(top, dict.fromkeys(later := [".env", "empty/.env", "d/keys/k"], b"secret"))
        attempts = [*reading("d/.env", "keys/k", "to-key", *later), "os.listdir(real + '/keys')"]
        await assert_refused(box, attempts)
        assert (await box.run(SPIN["python"], timeout=0.01)).error.kind == "timeout"
        await assert_refused(box, attempts)
        assert (await box.run("open('m/d/a').read()")).value == "a"


@pytest.mark.parametrize(
    ("replaced", "content", "exclude", "secret"),
    [
        ("top/d", {"top/d": Link("../outside")}, [".env"], "../outside/a"),
        ("top/d", {"top/d/a": Link("../../outside/a")}, [".env"], "../outside/a"),
        ("top/d", {"top/d/a/.env": b"secret"}, [".env"], "d/a/.env"),
        ("top", {"top": Link("outside")}, [], "a"),
    ],
)
async def test_a_new_guest_gets_nothing_that_has_taken_the_place_of_a_mounted_path(
    top, replaced, content, exclude, secret
):
    async with unguarded(top, exclude=exclude) as box:
        shutil.rmtree(top.parent / replaced)
        make_tree(top.parent, content)
        assert (await box.run(SPIN["python"], timeout=0.01)).error.kind == "timeout"
        await assert_refused(box, reading(secret))


async def test_a_pipe_in_a_mount_cannot_be_opened(top):
    os.mkfifo(top / "pipe")
    async with unguarded(top) as box:
        await assert_refused(box, ["os.open(real + '/pipe', os.O_RDONLY | os.O_NONBLOCK)"])


async def test_another_sandbox_cannot_read_the_mount(top):
    async with unguarded(top), unguarded(top / "empty") as other:
        await assert_refused(other, reading("../d/a"))


def test_doctor_notices_when_a_mounts_guards_are_off():
    with made_targets() as targets:
        findings = [finding.sound for finding in examine_mount("process", targets)]
    # Without the kernel's layer, the modes of the copy still stop a user who is not root.
    assert findings[0] and findings[-3:] == [False] * 3
