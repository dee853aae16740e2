"""A writable mount's changes become a patch that git takes, or are applied whole or not at all."""

import errno
import os
import random
import shutil
from itertools import count

import pytest

from sandbox import Mount, Sandbox, SandboxError
from tests.call_counts import counting_calls
from tests.repositories import Executable, Link, make_tree, patched_by_git, read_tree

SETUP = """
import os, pathlib, shutil
os.chdir('m')
def put(name, data=b'new'):
    (path := pathlib.Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
"""
LINES = b"".join(b"line %d\n" % n for n in range(40))
SCRIPT = Executable(b"#!/bin/sh\n")
ODD = ["a b ", "é", 'q"\\', "tab\t", "line\nfeed", "-x", "b/a"]


@pytest.fixture
def top(tmp_path):
    return make_tree(tmp_path / "top", {})


def sandbox_on(top, **options):
    return Sandbox("python", files={"m": Mount(top, writable=True, **options)})


async def result_of(code, top, **options):
    async with sandbox_on(top, **options) as box:
        return await box.run(SETUP + code)


async def changes_by(code, top, **options):
    result = await result_of(code, top, **options)
    assert result.error is None
    return result.changes["m"]


CASES = {
    "new": ({}, "put('d/e/a')", {"d/e/a": b"new"}),
    "removed": ({"d/a": b"a\n", "b": b"\0"}, "shutil.rmtree('d'); os.remove('b')", {}),
    "renamed": ({"d/a": LINES}, "os.rename('d', 'e')", {"e/a": LINES}),
    "swapped": (
        {"a": b"1", "b": b"2"},
        "for old, new in 'at', 'ba', 'tb': os.rename(old, new)",
        {"a": b"2", "b": b"1"},
    ),
    "binary": ({"a": b"\0" * 99}, "put('a', bytes(range(256)))", {"a": bytes(range(256))}),
    "not UTF-8": ({"a": b"\xe9\n"}, r"put('a', b'\xe8\n')", {"a": b"\xe8\n"}),
    "empty": (
        {"a": b"", "b": b"", "c": b"c"},
        "os.remove('a'); put('b'); put('c', b''); put('d', b'')",
        {"b": b"new", "c": b"", "d": b""},
    ),
    "CRLF": ({"a": b"1\r\n2\r\n"}, r"put('a', b'1\r\n3\r\n4\n')", {"a": b"1\r\n3\r\n4\n"}),
    "no final newline": (
        {"a": b"1\n2", "b": b"1\n", "c": b"1\n2"},
        r"put('a', b'1\n2\n'); put('b', b'1'); put('c', b'0\n2')",
        {"a": b"1\n2\n", "b": b"1", "c": b"0\n2"},
    ),
    "several hunks": (
        {"a": LINES},
        r"put('a', open('a', 'rb').read().replace(b'1\n', b'x\ny\n'))",
        {"a": LINES.replace(b"1\n", b"x\ny\n")},
    ),
    "odd names": (
        {name: name.encode() for name in ODD},
        f"for name in {ODD}: os.renames(name, name + '2'); put(name)",
        {**dict.fromkeys(ODD, b"new"), **{f"{name}2": name.encode() for name in ODD}},
    ),
    "an edited script": ({"a": SCRIPT}, "put('a')", {"a": Executable(b"new")}),
    "a replaced script": (
        {"a": SCRIPT},
        "put('t'); os.replace('t', 'a')",
        {"a": Executable(b"new")},
    ),
    "a renamed script": ({"a": SCRIPT}, "os.rename('a', 'b')", {"b": SCRIPT}),
    "a script that is renamed and edited": (
        {"a": SCRIPT},
        "os.renames('a', 'bin/a'); put('bin/a')",
        {"bin/a": Executable(b"new")},
    ),
    "a folder for a file": ({"a": b"1"}, "os.remove('a'); put('a/b')", {"a/b": b"new"}),
    "a file for a folder": ({"a/b/c": b"1"}, "shutil.rmtree('a'); put('a')", {"a": b"new"}),
    "through a link": (
        {"d/a": b"1", "l": Link("d")},
        "put('l/a'); put('l/b')",
        {"d/a": b"new", "d/b": b"new", "l": Link("d")},
    ),
    "a removed link": ({"a": b"1", "l": Link("./a")}, "os.remove('l')", {"a": b"1"}),
    "a file for a link": (
        {"a": b"1", "l": Link("a")},
        "os.remove('l'); put('l')",
        {"a": b"1", "l": b"new"},
    ),
    "a folder for a link": (
        {"d/a": b"1", "l": Link("d")},
        "os.remove('l'); put('l/a')",
        {"d/a": b"1", "l/a": b"new"},
    ),
}


@pytest.mark.parametrize(("before", "code", "after"), CASES.values(), ids=CASES)
async def test_git_and_apply_both_make_what_the_snippet_made(top, before, code, after):
    changes = await changes_by(code, make_tree(top, before))
    assert read_tree(top) == before
    assert patched_by_git(top, patch := changes.diff()) == after
    for _ in range(2):
        changes.apply()
        assert (read_tree(top), changes.diff()) == (after, patch)
        assert all(any(path.iterdir()) for path in top.rglob("*") if path.is_dir())


async def test_a_patch_shows_a_rename_and_only_the_lines_near_an_edit(top):
    code = "os.rename('a', 'b'); put('c', open('c', 'rb').read().replace(b'line 20', b'edit'))"
    patch = (await changes_by(code, make_tree(top, {"a": b"a", "c": LINES}))).diff()
    assert "rename from a\nrename to b\n" in patch
    assert "@@ -18,7 +18,7 @@\n line 17\n line 18\n line 19\n-line 20\n+edit\n" in patch


EDIT_EVERY_TENTH_LINE = r"""
lines = open('a', 'rb').readlines()
put('a', b''.join(line if n % 10 else b'edit\n' for n, line in enumerate(lines)))
"""


@pytest.mark.parametrize("copies", [1, 2])
async def test_a_patch_of_many_edits_takes_linear_work_and_has_only_those(tmp_path, copies):
    calls = []
    for size in (3000, 30_000):
        text = b"".join(b"line %d\n" % n for n in range(size // copies)) * copies
        top = make_tree(tmp_path / str(size), {"a": text})
        changes = await changes_by(EDIT_EVERY_TENTH_LINE, top)
        with counting_calls() as counted:
            patch = changes.diff()
        calls.append(counted.calls)
        assert patch.count("\n-line") == patch.count("\n+edit") == size // 10
        assert patched_by_git(top, patch) == {"a": changes.files["a"]}
    assert calls[1] < 11 * calls[0]


async def test_git_takes_a_patch_of_long_files_whose_lines_repeat_and_move(top):
    chance, before, after = random.Random(0), {}, {}
    for name, variety in enumerate([2, 30, 300, 1000, 10**6] * 4):
        lines = [b"%d\n" % chance.randrange(variety) for _ in range(1000)]
        before[str(name)] = b"".join(lines)
        for _ in range(chance.randrange(1, 30)):
            start, source = chance.randrange(len(lines)), chance.randrange(len(lines))
            moved = lines[source : source + chance.randrange(40)]
            del lines[source : source + chance.choice([0, len(moved)])]
            lines[start : start + chance.randrange(3)] = moved
        after[str(name)] = b"".join(lines)
    async with sandbox_on(make_tree(top, before)) as box:
        code = SETUP + "for name in after: put(name, after[name])"
        result = await box.run(code, inputs={"after": after})
    assert patched_by_git(top, result.changes["m"].diff()) == after


@pytest.mark.parametrize(
    ("meanwhile", "conflict"),
    [
        (lambda top: (top / "d/edited").write_text("2"), "d/edited"),
        (lambda top: (top / "d/edited").unlink(), "d/edited"),
        (lambda top: (top / "removed").write_text("2"), "removed"),
        (lambda top: make_tree(top, {"e/new": b"mine"}), "e/new"),
        (lambda top: make_tree(top, {"e": b"mine"}), "e/new"),
        (lambda top: make_tree(top, {"e/new/a": b"mine"}), "e/new"),
        (lambda top: make_tree(top, {"e": Link("../outside")}), "e/new"),
        (lambda top: make_tree(top, {"e/new": Link("../../outside/edited")}), "e/new"),
        (lambda top: [shutil.rmtree(top / "d"), (top / "d").symlink_to("../outside")], "d/edited"),
    ],
)
async def test_apply_changes_nothing_if_an_original_has_changed(top, meanwhile, conflict):
    make_tree(top.parent, {"outside/edited": b"1", "top/d/edited": b"1", "top/removed": b"1"})
    changes = await changes_by("put('a'); put('d/edited'); put('e/new'); os.remove('removed')", top)
    patch = changes.diff()
    meanwhile(top)
    before = read_tree(top.parent)
    with pytest.raises(SandboxError, match=f"Nothing was applied.*: '{conflict}'\\."):
        changes.apply()
    assert (read_tree(top.parent), changes.diff()) == (before, patch)


async def test_apply_keeps_permissions_and_the_users_other_edits(top):
    make_tree(top, {"a": b"1", "b": b"1"}).joinpath("a").chmod(0o4640)
    changes = await changes_by("put('a')", top)
    (top / "b").write_text("mine")
    os.utime(top / "a")
    changes.apply()
    assert read_tree(top) == {"a": b"new", "b": b"mine"}
    assert (top / "a").stat().st_mode & 0o7777 == 0o640


async def test_an_original_that_changed_before_the_snippets_edit_is_a_conflict(top):
    async with sandbox_on(make_tree(top, {"a": b"1"})) as box:
        (top / "a").write_text("2")
        changes = (await box.run(SETUP + "put('a')")).changes["m"]
    for use in (changes.diff, changes.apply):
        with pytest.raises(SandboxError, match=r"have changed in .*: 'a'"):
            use()
    assert (changes.files, read_tree(top)) == ({"a": b"new"}, {"a": b"2"})


def fail_renames(monkeypatch, should_fail):
    rename, numbers = os.rename, count()

    def failing(*args, **options):
        if should_fail(next(numbers)):
            raise OSError(errno.EIO, "the disk failed")
        rename(*args, **options)

    monkeypatch.setattr(os, "rename", failing)


async def test_apply_undoes_its_work_whichever_step_fails(top, monkeypatch):
    make_tree(top, before := {"a": b"1", "b": b"2", "c/d": b"3"})
    changes = await changes_by("put('a'); os.remove('b'); put('b/e/f'); shutil.rmtree('c')", top)
    names = sorted(top.rglob("*"))
    for step in range(5):
        with monkeypatch.context() as patch, pytest.raises(SandboxError, match="the disk failed"):
            fail_renames(patch, step.__eq__)
            changes.apply()
        assert (read_tree(top), sorted(top.rglob("*"))) == (before, names)
    changes.apply()
    assert read_tree(top) == {"a": b"new", "b/e/f": b"new"}


async def test_an_original_that_cannot_be_put_back_is_kept_and_the_error_says_where(
    top, monkeypatch
):
    changes = await changes_by("put('a')", make_tree(top, {"a": b"precious"}))
    fail_renames(monkeypatch, lambda number: number > 0)
    with pytest.raises(SandboxError, match="could not be put back") as raised:
        changes.apply()
    [(name, data)] = read_tree(top).items()
    assert data == b"precious" and name.endswith("-a") and name.split("/")[0] in str(raised.value)


async def test_changes_start_again_from_what_was_applied(top):
    async with sandbox_on(make_tree(top, {"a": b"1\n", "b": b"b"})) as box:
        (await box.run(SETUP + r"put('a', b'2\n'); os.rename('b', 'c')")).changes["m"].apply()
        changes = (await box.run(r"put('a', b'1\n'); os.rename('c', 'b')")).changes["m"]
        assert "-2\n+1\n" in changes.diff() and "rename from c" in changes.diff()
        changes.apply()
        assert not (await box.run("1")).changes["m"]
    assert read_tree(top) == {"a": b"1\n", "b": b"b"}


async def test_changes_start_from_what_was_applied_even_if_the_user_has_edited_it(top):
    async with sandbox_on(make_tree(top, {"a": b"1"})) as box:
        (await box.run(SETUP + "put('a')")).changes["m"].apply()
        (top / "a").write_text("formatted")
        (await box.run("put('b')")).changes["m"].apply()
    assert read_tree(top) == {"a": b"formatted", "b": b"new"}


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("put('.env')", "excluded"),
        ("put('d/keys/new')", "excluded"),
        ("put('.git/config')", "git's own"),
        ("os.remove('.git/config')", "git's own"),
        ("put('d/.GIT/hooks/pre-commit')", "git's own"),
        ("put('out')", "leads out"),
        ("put('out/a')", "leads out"),
        ("put('\\udcff')", "not UTF-8"),
        ("os.rename('l', 'moved')", "a link"),
    ],
)
async def test_what_may_not_reach_the_original_is_an_error_and_no_change(top, code, reason):
    make_tree(top.parent, {"outside/a": b"1"})
    links = {"out": Link("../outside"), "l/a": Link("../a")}
    make_tree(top, {".env": b"1", ".git/config": b"1", "a": b"1", **links})
    before = read_tree(top.parent)
    result = await result_of(f"put('fine'); {code}", top, exclude=[".env", "keys/"])
    assert reason in result.error.message and result.files == {"m/fine": b"new"}
    result.changes["m"].apply()
    after = read_tree(top.parent)
    assert after.pop("top/fine") == b"new"
    assert after.items() <= before.items() and before.keys() - after.keys() <= {"top/l/a"}
