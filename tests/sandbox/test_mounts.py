"""A sandbox sees a mount as an ordinary folder, and keeps its changes for as long as it lasts."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import anyio
import msgspec
import pytest

from sandbox import Limits, Mount, Sandbox, SandboxError
from sandbox.embedding import (
    MemoryAccount,
    Suspended,
    in_slices,
    mounted_again,
    pack_inputs,
    read_mounts,
)
from tests.processes import SPIN, guests, no_guests, until
from tests.recording import Recorder
from tests.repositories import Link, make_tree, read_tree
from tests.users import as_an_ordinary_user

MB = 2**20
TREE = {"a.txt": b"a", "src/b.py": b"bb", "src/deep/c.py": b"ccc"}


@pytest.fixture
def top(tmp_path):
    return make_tree(tmp_path / "top", TREE)


@pytest.fixture(params=[False, True], ids=["read-only", "writable"])
def writable(request):
    return request.param


@pytest.fixture
def repo(top):
    return {"m": Mount(top, writable=True)}


@pytest.fixture
def read(pick):
    return lambda name: pick(f"assert(io.open('{name}')):read('a')", f"open('{name}').read()")


@pytest.fixture
def append(pick):
    return lambda name, text: pick(
        f"assert(io.open('{name}', 'a')):write('{text}'):close();\n",
        f"with open('{name}', 'a') as _: _.write('{text}')\ndel _\n",
    )


@pytest.fixture
def remove(pick):
    return lambda name: pick(f"assert(os.remove('{name}'));\n", f"import os; os.remove('{name}')\n")


@pytest.fixture
def session(sessions, repo):
    return sessions.new(files={}, mounts=read_mounts(repo, None))


ORDINARY = {
    "sorted(f'{d}/{n}' for d, _, names in os.walk('.') for n in names)": [f"./m/{n}" for n in TREE],
    "sorted(map(str, Path().rglob('*.py')))": ["m/src/b.py", "m/src/deep/c.py"],
    "glob.glob('**/c.py', recursive=True)": ["m/src/deep/c.py"],
    "[b.is_file(), b.is_symlink(), b.parent.is_symlink()]": [True, False, False],
    "[os.stat(b).st_size, os.lstat(b).st_size, os.path.islink(b)]": [2, 2, False],
    "str(b.resolve().relative_to(Path.cwd()))": "m/src/b.py",
    "[(e.is_file(), e.stat().st_size) for e in os.scandir('m/src/deep')]": [[True, 3]],
    "[(e.is_symlink(), e.is_file(follow_symlinks=False)) for e in os.scandir('m/src/deep')]": [
        [False, True]
    ],
    "Path(shutil.copy2(b, 'copy')).read_text()": "bb",
    "Path(shutil.copytree('m', 'tree'), 'a.txt').write_text('mine')": 4,
    "Path(shutil.copytree('m', 'kept', symlinks=True), 'a.txt').read_text()": "a",
    "tarfile.open(shutil.make_archive('t', 'tar', 'm')).extractfile('./a.txt').read()": b"a",
    "zipfile.ZipFile(shutil.make_archive('z', 'zip', 'm')).read('src/b.py')": b"bb",
}


async def test_pythons_modules_see_an_ordinary_folder(top, writable):
    setup = "import glob, os, shutil, tarfile, zipfile; from pathlib import Path"
    async with Sandbox("python", files={"m": Mount(top, writable=writable)}) as box:
        await box.run(f"{setup}; b = Path('m/src/b.py')")
        results = {code: await box.run(code) for code in ORDINARY}
    assert {code: result.error or result.value for code, result in results.items()} == ORDINARY
    assert read_tree(top) == TREE


async def test_only_a_link_of_the_original_is_a_link(top, writable):
    make_tree(top, {"file": Link("a.txt"), "folder": Link("src")})
    code = """
[sorted(e.name for e in scandir('m') if e.is_symlink()), islink('m/file'), islink('m/a.txt'),
 next(walk('m'))[1].count('folder'), realpath('m/file') == abspath('m/a.txt')]
"""
    async with Sandbox("python", files={"m": Mount(top, writable=writable)}) as box:
        await box.run("from os import scandir, walk; from os.path import abspath, islink, realpath")
        assert (await box.run(SPIN["python"], timeout=0.01)).lost == []
        assert (await box.run(code)).value == [["file", "folder"], True, False, 1, True]


@pytest.mark.parametrize(
    ("package", "queries"),
    [
        (
            "duckdb",
            [
                f"duckdb.sql(\"select sum(n) from read_parquet('m/{pattern}')\").fetchall()[0][0]"
                for pattern in ("*/*.parquet", "**/*.parquet", "**/*")
            ],
        ),
        (
            "polars",
            [
                f"polars.scan_parquet('{pattern}').collect()['n'].sum()"
                for pattern in ("m/*/*.parquet", "m/**/*.parquet", "m")
            ],
        ),
    ],
)
async def test_native_packages_query_a_partitioned_lake(tmp_path, writable, package, queries):
    pytest.importorskip(package)
    from pyarrow import parquet, table

    for year in (1, 2):
        (tmp_path / f"year={year}").mkdir()
        parquet.write_table(table({"n": [year, 10]}), tmp_path / f"year={year}/part.parquet")
    files = {"m": Mount(tmp_path, writable=writable)}
    async with Sandbox("python", allow_imports=[package], files=files) as box:
        results = [await box.run(f"import {package}; {query}") for query in queries]
    assert [result.error or result.value for result in results] == [23, 23, 23]


@pytest.mark.parametrize("isolation", ["kernel", "process"])
async def test_links_inside_work_and_others_spoil_nothing(language, top, writable, isolation, read):
    make_tree(top.parent, {"outside": b"secret"})
    inside = {"file": Link("a.txt"), "whole": Link(f"{top}/a.txt"), "src/up": Link("..")}
    others = {"out": Link("../outside"), "hidden": Link(".env"), "loop": Link("loop")}
    make_tree(top, {".env": b"secret", "broken": Link("nothing"), **inside, **others})
    os.mkfifo(top / "pipe")
    files = {"m": Mount(top, writable=writable, exclude=[".env"])}
    async with Sandbox(language, files=files, isolation=isolation) as box:
        for name in ("file", "whole", "src/up/a.txt"):
            assert (await box.run(read(f"m/{name}"))).value == "a"
        for name in (*others, "broken", "pipe", ".env"):
            assert "No such file" in (await box.run(read(f"m/{name}"))).error.message


@pytest.mark.parametrize(
    ("pattern", "hidden"),
    [
        ("b.py", ["src/b.py", "line\nfeed/b.py"]),
        ("src/deep", ["src/deep/c.py"]),
        ("./a.txt", ["a.txt"]),
        ("{top}/a.txt", ["a.txt"]),
        ("deep/", ["src/deep/c.py"]),
        ("src/*.py", ["src/b.py"]),
        ("[1].txt", ["[1].txt"]),
        ("#x", ["#x"]),
    ],
)
async def test_exclude_takes_the_lines_of_a_gitignore_and_plain_paths(top, pattern, hidden):
    make_tree(top, dict.fromkeys(["src/a.txt", "[1].txt", "#x", "line\nfeed/b.py"], b""))
    files = {"m": Mount(top, exclude=[pattern.format(top=top)])}
    async with Sandbox("python", files=files) as box:
        code = "import os; [f'{d}/{n}'[2:] for d, _, names in os.walk('m') for n in names]"
        assert {*(await box.run(code)).value} == read_tree(top).keys() - hidden


async def test_a_read_only_mount_cannot_be_changed(language, top, append, remove, pick):
    rename = pick("assert(os.rename('{}', '{}'))", "import os; os.rename('{}', '{}')").format
    changes = [append("m/a.txt", "x"), append("m/src/new", "x"), remove("m/a.txt")]
    async with Sandbox(language, files={"m": Mount(top), "own": b""}) as box:
        for code in (*changes, rename("m", "n"), rename("m/src", "n"), rename("own", "m/a.txt")):
            result = await box.run(code)
            assert "Permission denied" in result.error.message
            assert (result.files, result.removed, result.changes) == ({}, [], {})
    assert read_tree(top) == TREE


async def test_without_the_kernel_a_write_still_does_not_reach_the_original(top):
    async with Sandbox("python", files={"m": Mount(top)}, isolation="process") as box:
        await box.run("import os; os.chmod('m/a.txt', 0o644); open('m/a.txt', 'w').close()")
        assert (await box.run("open('m/a.txt').read()")).value == ""
    assert read_tree(top) == TREE


async def test_a_result_has_its_runs_changes_and_all_so_far(language, top, repo, append, remove):
    async with Sandbox(language, files=repo) as box:
        assert not (await box.run("1")).changes["m"]
        first = await box.run(append("m/a.txt", "!") + append("m/brief", "") + append("own", "o"))
        second = await box.run(remove("m/src/b.py") + remove("m/brief") + remove("own"))
    assert (first.files, first.removed) == ({"m/a.txt": b"a!", "m/brief": b"", "own": b"o"}, [])
    assert (second.files, second.removed) == ({}, ["m/brief", "m/src/b.py", "own"])
    changes = second.changes["m"]
    assert (changes.files, changes.removed) == ({"a.txt": b"a!"}, ["src/b.py"])
    assert read_tree(top) == TREE


@pytest.mark.parametrize(
    ("code", "files", "removed"),
    [
        ("os.close(os.open('m/a.txt', os.O_WRONLY | os.O_TRUNC))", {"m/a.txt": b""}, []),
        ("os.truncate('m/src/b.py', 1)", {"m/src/b.py": b"b"}, []),
        ("os.write(kept, b'x')", {"m/a.txt": b"x"}, []),
        ("os.rename('m/src/deep', 'm/d')", {"m/d/c.py": b"ccc"}, ["m/src/deep/c.py"]),
        ("os.replace('m/a.txt', 'm/src/b.py')", {"m/src/b.py": b"a"}, ["m/a.txt"]),
        ("os.write(kept, b'a')", {}, []),
    ],
)
async def test_each_way_to_change_a_file_is_noticed_after_idle_runs(repo, code, files, removed):
    async with Sandbox("python", files=repo) as box:
        await box.run("import os; kept = os.open('m/a.txt', os.O_WRONLY)")
        await box.run("1")
        result = await box.run(code)
    assert (result.error, result.files, result.removed) == (None, files, removed)


async def test_a_change_through_a_mapping_is_noticed_in_every_run(repo):
    async with Sandbox("python", files=repo, allow_imports=["mmap"]) as box:
        await box.run("import mmap; f = open('m/a.txt', 'r+b'); view = mmap.mmap(f.fileno(), 0)")
        for letter in b"xy":
            assert (await box.run(f"view[0] = {letter}")).files == {"m/a.txt": bytes([letter])}


async def test_a_read_only_mount_is_not_copied_or_counted_and_can_be_mapped(top):
    with (top / "huge").open("wb") as file:
        file.truncate(8 * 2**30)
    make_tree(top, {f"many/{n}": b"" for n in range(300)})
    options = {"limits": Limits(disk=MB), "allow_imports": ["mmap", "msgspec"]}
    async with Sandbox("python", files={"m": Mount(top)}, **options) as box:
        code = "import mmap; f = open('m/huge'); mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)[-1]"
        assert (await box.run(code)).value == 0
        assert (await box.run("open('own', 'wb').write(bytes(1_000_000))")).value == 1_000_000
        assert len(await box.dump()) < 1_010_000


async def test_a_writable_mount_counts_and_does_not_pass_through_the_host(top, repo):
    (top / "big").write_bytes(bytes(30 * MB))
    with pytest.raises(ValueError, match=r"with 'm' they take.*sandbox_disk.*Limits\(disk=\)"):
        Sandbox(files=repo, limits=Limits(disk=MB))
    tracemalloc.start()
    try:
        async with Sandbox("python", files=repo, limits=Limits(disk=31 * MB)) as box:
            error = (await box.run(f"open('own', 'wb').write(bytes({2 * MB}))")).error
            assert "No space left" in error.message and "sandbox_disk" in error.message
            assert len(await box.dump()) < 10_000
        assert tracemalloc.get_traced_memory()[1] < 10 * MB
    finally:
        tracemalloc.stop()


async def test_changes_outlive_a_timeout(language, repo, read, append, remove):
    async with Sandbox(language, files=repo) as box:
        await box.run(append("m/new", "1"))
        result = await box.run(
            append("m/a.txt", "!") + remove("m/src/b.py") + SPIN[language], timeout=1
        )
        assert (result.error.kind, result.removed) == ("timeout", ["m/src/b.py"])
        result = await box.run(read("m/a.txt"))
    assert (result.value, result.changes["m"].files) == ("a!", {"a.txt": b"a!", "new": b"1"})


async def test_a_mount_that_replaces_another_after_a_cancelled_run_has_no_changes(
    session, language, tmp_path, append
):
    await no_guests()
    await session.run("1", Recorder())
    made = Path(guests()[0].cwd(), "own")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.run, append("own", "") + SPIN[language], Recorder())
        await until(made.exists)
        tasks.cancel_scope.cancel()
    other = Mount(make_tree(tmp_path / "other", {"z": b""}), writable=True)
    session.add_files({}, read_mounts({"m": other}, None))
    assert (await session.run("1", Recorder())).files == {"own": b""}
    assert not (await session.changes())["m"]


@pytest.mark.parametrize("where", ["its guest", "a new guest", "a new session"])
async def test_a_suspended_run_resumes_with_its_edits_made_once(
    sessions, session, repo, where, append, remove
):
    await session.run(append("m/a.txt", "1") + remove("m/src/b.py"), Recorder())
    edits = append("m/a.txt", "2") + remove("m/src/deep/c.py") + append("m/new", "n")
    with pytest.raises(Suspended):
        await session.run(edits + "ask(1)\n" + append("m/a.txt", "3"), Recorder())
    if where == "a new guest":
        await session.park()
        await session.evict()
    elif where == "a new session":
        records = {name: mounted.record for name, mounted in session.mounts.items()}
        session = sessions.copy(session, mounts=mounted_again(records, read_mounts(repo, None)))
    result = await session.continue_run(Recorder())
    assert (result.error, result.removed) == (None, ["m/src/deep/c.py"])
    assert result.files == {"m/a.txt": b"a123", "m/new": b"n"}
    assert session.removed_from_mounts == {"m/src/b.py", "m/src/deep/c.py"}


async def test_a_replay_that_reads_a_changed_original_fails_and_is_undone(
    session, top, read, append, remove
):
    with pytest.raises(Suspended):
        await session.run(remove("m/src/b.py") + f"ask({read('m/a.txt')})", Recorder())
    await session.park()
    await session.evict()
    (top / "a.txt").write_text("other")
    assert (await session.continue_run(Recorder())).error.kind == "crashed"
    assert (await session.run(read("m/src/b.py"), Recorder())).value == "bb"
    assert not (await session.changes())["m"]


async def test_a_dump_has_the_changes_and_never_a_path(language, top, repo, read, append, remove):
    async with Sandbox(language, files=repo) as box:
        await box.run(append("m/a.txt", "!") + remove("m/src/deep/c.py"))
        state = await box.dump()
    assert str(top).encode() not in state
    for files, cause in [
        (None, r"a mount named 'm'.*Mount\(\.\.\.\)"),
        ({"m": Mount(top)}, "must be mounted as writable"),
        (
            {"m": Mount(top, writable=True, exclude=["a.txt"])},
            "has changes, but that path is excluded",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            Sandbox(language, state=state, files=files)
    async with Sandbox(language, state=state, files=repo) as box:
        assert (await box.run(read("m/src/deep/c.py"))).error
        result = await box.run(read("m/a.txt"))
    assert (result.value, result.files, result.removed) == ("a!", {}, [])
    result.changes["m"].apply()
    assert read_tree(top) == {"a.txt": b"a!", "src/b.py": b"bb"}


async def test_a_forged_record_cannot_lead_out_of_the_mount(sessions, top, repo):
    def forged(path):
        record = msgspec.msgpack.encode({"originals": {path: None}})
        mounts = mounted_again({"m": record}, read_mounts(repo, None))
        return sessions.new(files={f"m/{path}": b"forged"}, mounts=mounts)

    make_tree(top.parent, {"outside/a": b"1", "top/out": Link("../outside")})
    for path, cause in {"../outside/b": "leaves", ".git/config": "git's own"}.items():
        with pytest.raises(ValueError, match=cause):
            forged(path)
    with pytest.raises(SandboxError, match="Nothing was applied"):
        (await forged("out/b").changes())["m"].apply()
    assert read_tree(top.parent / "outside") == {"a": b"1"}


async def test_what_the_original_gains_in_the_way_of_a_dumps_files_is_never_removed(top, repo):
    async with Sandbox("python", files=repo) as box:
        await box.run("import os; os.mkdir('m/x'); open('m/x/1', 'w'); open('m/y', 'w').close()")
        state = await box.dump()
    make_tree(top, gained := {"x": b"mine", "y/deep/1": b"mine"})
    async with Sandbox("python", state=state, files=repo) as box:
        changes = (await box.run("open('own', 'w').close()")).changes["m"]
    assert (changes.files, changes.removed) == ({"x/1": b"", "y": b""}, [])
    with pytest.raises(SandboxError, match="'x/1', 'y'"):
        changes.apply()
    assert read_tree(top) == TREE | gained


@pytest.mark.parametrize("exclude", [[], [".env"]], ids=["whole", "with exclude"])
async def test_a_read_only_mount_shows_a_file_as_it_is_now(top, exclude):
    async with Sandbox("python", files={"m": Mount(top, exclude=exclude)}) as box:
        await box.run("1")
        (top / "a.txt").write_text("edited")
        make_tree(top, {"saved": b"replaced"}).joinpath("saved").replace(top / "src/b.py")
        (top / "src/deep/c.py").unlink()
        assert (await box.run("open('m/a.txt').read()")).value == "edited"
        result = await box.run("open('m/src/b.py').read()")
        if exclude:  # the kernel's rule is for the file that had this name
            assert "Permission denied" in result.error.message
        else:
            assert result.value == "replaced"
        assert "No such file" in (await box.run("open('m/src/deep/c.py')")).error.message


async def test_a_writable_mount_does_not_follow_its_original(top, repo):
    async with Sandbox("python", files=repo) as box:
        shutil.rmtree(top)
        result = await box.run("open('own', 'w').write(open('m/a.txt').read())")
    assert (result.value, bool(result.changes["m"])) == (1, False)


async def test_a_folder_that_goes_before_the_first_run_is_named(top, repo):
    box = Sandbox(files=repo)
    shutil.rmtree(top)
    with pytest.raises(SandboxError, match=f"cannot mount {top}"):
        await box.run("1")


async def test_another_session_gets_a_mount_as_it_is_in_mid_run(
    sessions, session, read, append, remove
):
    child = sessions.new()

    async def hand_over():
        mounted, files = await in_slices(session.copy_of_mount, "m")
        child.add_files(files, {"m": mounted})

    await session.run(append("m/early", "e"), Recorder())
    edits = append("m/a.txt", "!") + remove("m/src/b.py") + "hand_over()\n" + append("m/a.txt", "?")
    result = await session.run(edits, Recorder(hand_over=hand_over))
    assert (result.files, result.removed) == ({"m/a.txt": b"a!?"}, ["m/src/b.py"])
    assert (await child.run(read("m/a.txt"), Recorder())).value == "a!"
    await child.run(append("m/early", "+"), Recorder())
    changes = (await child.changes())["m"]
    assert (changes.files, changes.removed) == ({"a.txt": b"a!", "early": b"e+"}, ["src/b.py"])
    assert session.files["m/early"] == b"e"

    await session.run(remove("m/early") + "hand_over()", Recorder(hand_over=hand_over))
    assert (await child.run(read("m/a.txt"), Recorder())).value == "a!?"
    assert (await child.changes())["m"].files == {"a.txt": b"a!?"}


async def test_a_mount_that_is_given_again_keeps_its_changes(session, top, repo, append):
    await session.run(append("m/a.txt", "!"), Recorder())
    session.add_files({}, read_mounts(repo, None))
    assert (await session.run(append("m/a.txt", "?"), Recorder())).files == {"m/a.txt": b"a!?"}
    with pytest.raises(ValueError, match="has changes, so give this another name"):
        session.add_files({}, read_mounts({"m": Mount(top / "src")}, None))


async def test_a_running_session_can_read_a_mount_that_is_added(sessions, top, read):
    session = sessions.new(files={})
    await session.run("n = 1", Recorder())
    session.add_files({}, read_mounts({"m": Mount(top)}, None))
    assert [(await session.run(c, Recorder())).value for c in (read("m/a.txt"), "n")] == ["a", 1]


async def test_forgetting_variables_keeps_the_files_and_those_that_are_named(
    sessions, session, read, append, pick
):
    session.add_inputs(pack_inputs({"rows": [1], "limit": 5}))
    changes = pick("rows[2] = 2; other = rows; n = 1\n", "rows.append(2); other = rows; n = 1\n")
    await session.run(changes + append("m/a.txt", "!"), Recorder())
    await session.forget_variables(["rows", "limit"])
    for each in (sessions.copy(session, mounts=session.mounts), session):
        result = await each.run(pick("return rows, limit", "rows, limit"), Recorder())
        assert (result.value, result.lost) == ([[1, 2], 5], [])
        assert [(await each.run(name, Recorder())).value for name in ("other", "n")] == [None] * 2
        await each.forget_variables([])
        assert (await each.run("rows", Recorder())).value is None
        assert (await each.run(read("m/a.txt"), Recorder())).value == "a!"


async def test_changed_files_count_in_the_account_for_files(sessions, repo, append):
    memory = MemoryAccount(limit=MB)
    session = sessions.new(files={}, mounts=read_mounts(repo, None), file_memory=memory)
    await session.run(append("m/a.txt", "x" * 5000), Recorder())
    assert 5000 < memory.used < 6000
    await session.close()
    assert memory.used == 0


def test_an_outline_is_short_and_shares_its_room_between_folders(tmp_path):
    names = [f"{folder}/{'long' * 10}{n}" for folder in "abc" for n in range(100)]
    make_tree(tmp_path, dict.fromkeys([*names, "c/deep/er/1", os.fsdecode(b"\xff")], b"12"))
    mounted = read_mounts({"m": Mount(tmp_path)}, None)["m"]
    assert (mounted.size, mounted.files, mounted.folders) == (604, 302, 5)
    assert mounted.outline[:4] == [("a/", 100), ("b/", 100), ("c/", 101), ("\ufffd", 1)]
    assert ("c/deep/", 1) in mounted.outline
    assert len("".join(f"{name} ({files:,} files)\n" for name, files in mounted.outline)) < 1700


def test_a_mount_that_has_been_used_can_be_pickled(top):
    read_mounts({"m": (mount := Mount(top))}, None)
    assert pickle.loads(pickle.dumps(mount)) == mount


@pytest.mark.parametrize(
    ("files", "error", "cause"),
    [
        (lambda top: {"m": Mount(top / "no")}, ValueError, "cannot mount .*no: No such file"),
        (lambda top: {"m": Mount(top / "a.txt")}, ValueError, "Give one file as a Path"),
        (lambda top: {"m": Mount(tempfile.gettempdir())}, ValueError, "folders of all sandboxes"),
        (lambda top: {".": Mount(top)}, ValueError, "needs a plain name"),
        (lambda top: {"a/b": Mount(top)}, ValueError, "needs a plain name"),
        (lambda top: {"..": Mount(top)}, ValueError, "leaves the working folder"),
        (lambda top: {"m": Mount(top), "./m": Mount(top)}, ValueError, "used twice"),
        (lambda top: {"m": Mount(top), "m/a": b""}, ValueError, "inside the mount 'm'"),
        (lambda top: {"m": Mount(top, exclude=".env")}, TypeError, r"write \['.env'\]"),
        (lambda top: {"m": Mount(top, exclude=["../a"])}, ValueError, "names nothing inside"),
        (lambda top: {"m": Mount(top, exclude=[b"a"])}, TypeError, "must be text"),
    ],
)
def test_a_mount_that_cannot_be_given_is_refused_with_the_cause(top, files, error, cause):
    with pytest.raises(error, match=cause):
        Sandbox(files=files(top))


def test_an_ordinary_user_can_rebuild_and_remove_read_only_mounts():
    program = """
import pathlib, sys, tempfile
from sandbox import Mount, Sandbox
from sandbox.embedding import Runner, Session, read_mounts
from tests.recording import Recorder
(top := pathlib.Path(sys.argv[1], 'top/deep')).mkdir(parents=True)
(top / 'a').write_text('a')
(temporary := pathlib.Path(sys.argv[1], 'tmp')).mkdir()
tempfile.tempdir = str(temporary)

async def main():
    session = Session(files={})
    for folder, name in ((top.parent, 'm/deep/a'), (top, 'm/a')):
        session.add_files({}, read_mounts({'m': Mount(folder)}, None))
        print((await session.run(f"io.open('{name}'):read()", Recorder())).value)
    await session.close()

Runner().block_on(main)
print(list(temporary.glob('*/*')))
left_open = Sandbox(files={'m': Mount(top.parent)})
left_open.run_sync('1')
"""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o777)
        command = as_an_ordinary_user([sys.executable, "-c", program, scratch])
        assert subprocess.check_output(command, text=True) == "a\na\n[]\n"
        assert read_tree(Path(scratch)) == {"top/deep/a": b"a"}
        assert not list(Path(scratch, "tmp").iterdir())
