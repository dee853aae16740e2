"""Files go into a sandbox's working folder, and what snippets write there comes back."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import psutil
import pytest

from sandbox import Limits, Sandbox
from sandbox.embedding import Interface, MemoryAccount, Session, read_files
from tests.processes import SPIN, both_backends, guests, no_guests, until, wait_until

MB = 2**20


class NoFunctions:
    interface = Interface()

    def on_kill(self):
        pass


@pytest.fixture
def write(pick):
    """Make a statement that writes a text, some number of times, and leaves the file open."""
    return lambda name, text, times=1: pick(
        f"f = io.open('{name}', 'w'); assert(f:write(('{text}'):rep({times})));\n",
        f"f = open('{name}', 'w'); _ = f.write('{text}' * {times})\n",
    )


@pytest.fixture
def read(pick):
    return lambda name: pick(f"io.open('{name}'):read('a')", f"open('{name}').read()")


@pytest.fixture
async def session(language):
    session = Session(language, files={"given": b"old"}, limits=Limits(disk=MB))
    yield session
    await session.close()


async def run(session, code, **options):
    return await session.run(code, NoFunctions(), **options)


def folder_of_the_guest():
    [guest] = guests()
    return Path(guest.cwd())


@both_backends
async def test_a_snippet_reads_copies_and_the_result_has_what_it_changed(
    language, tmp_path, read, write
):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/b.txt").write_text("b")
    (original := tmp_path / "c.txt").write_text("c")
    files = {"./a.txt": b"a", "in": tmp_path / "data", "c.txt": original}
    async with Sandbox(language, files=files) as box:
        results = [await box.run(read(name)) for name in ("a.txt", "in/deep/b.txt", "c.txt")]
        assert [(each.value, each.files) for each in results] == [("a", {}), ("b", {}), ("c", {})]
        result = await box.run(write("c.txt", "C") + write("in/new", "n"))
        assert result.files == {"c.txt": b"C", "in/new": b"n"}
        assert (await box.run("1")).files == {}
    assert original.read_text() == "c"


async def test_each_of_many_quick_changes_of_the_same_size_is_noticed(language, write):
    async with Sandbox(language, files={}) as box:
        for n in range(10, 60):
            assert (await box.run(write("n", n))).files == {"n": str(n).encode()}


async def test_a_run_that_is_killed_gives_its_files_and_they_stay(session, language, pick, read):
    code = pick("io.open('a', 'w'):write(1):close()\n", "open('a', 'w').write('1')\n")
    result = await run(session, code + SPIN[language], timeout=1)
    assert (result.error.kind, result.files) == ("timeout", {"a": b"1"})
    assert (await run(session, read("a"))).value == "1"


async def test_files_outlive_an_eviction_and_go_at_a_reset(session, read, write, pick):
    await no_guests()
    await run(session, write("a", "1") + pick("f:close(); f = nil", "del f"))
    folder = folder_of_the_guest()
    await session.park()
    await session.evict()
    await no_guests()
    assert (await run(session, read("a"))).value == "1"
    session.reset()
    assert (session.files, folder.exists()) == ({}, False)
    assert (await run(session, read("a"))).error
    assert (await run(session, write("b", "2"))).files == {"b": b"2"}


async def test_a_sessions_files_keep_their_identity_while_unchanged(session, write, pick):
    given = session.files["given"]
    made = (await run(session, write("a", "12") + write("b", "34"))).files["a"]
    await run(session, write("a", "12") + pick("os.remove('b')", "import os; os.remove('b')"))
    assert sorted(session.files) == ["a", "given"]
    assert session.files["given"] is given and session.files["a"] is made


async def test_added_files_replace_what_is_in_their_way(session, read, write):
    await run(session, write("a", "1"))
    session.add_files({"a/b": b"2", "given": b"new"})
    assert session.files == {"a/b": b"2", "given": b"new"}
    result = await run(session, read("a/b"))
    assert (result.value, result.files) == ("2", {})
    session.add_files({"a": b"3"})
    assert (await run(session, read("a"))).value == "3"
    assert session.files == {"a": b"3", "given": b"new"}


async def test_added_files_count_towards_the_disk_limit(session, write):
    await run(session, write("a", "1"))
    session.add_files({"big": bytes(900_000)})
    with pytest.raises(ValueError, match="disk limit"):
        session.add_files({"more": bytes(200_000)})
    assert "No space left" in (await run(session, write("b", "x", 200_000))).error.message


async def test_a_session_gets_a_folder_when_it_is_first_given_files(language, read):
    session = Session(language)
    await run(session, "n = 1")
    assert session.files is None
    session.add_files({"a": b"1"})
    assert [(await run(session, code)).value for code in (read("a"), "n")] == ["1", 1]
    await session.close()


async def test_a_file_that_the_host_has_no_room_for_stays_until_it_has(session, write, pick):
    memory = MemoryAccount(limit=200_000)
    session.add_files({"free": bytes(500_000)})
    result = await run(session, write("a", "x", 150_000) + write("b", "y", 150_000), memory=memory)
    assert list(result.files) == ["a"] and "b" not in session.files
    assert "not collected or saved: 'b' (the host has no room" in result.error.message
    assert 150_000 < memory.used < 160_000
    assert (await run(session, "1", memory=memory)).error is None
    remove = pick("os.remove('a')", "import os; os.remove('a')")
    assert (await run(session, remove, memory=memory)).files == {"b": b"y" * 150_000}
    session.reset()
    assert memory.used == 0


async def test_the_files_of_a_cancelled_run_come_with_the_next_result(session, language, write):
    await no_guests()
    await run(session, "1")
    made = folder_of_the_guest() / "a"
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, session, write("a", "") + SPIN[language])
        await until(made.exists)
        tasks.cancel_scope.cancel()
    assert (await run(session, "1")).files == {"a": b""}


async def test_a_result_names_what_was_removed_or_renamed_away(language, pick):
    async with Sandbox(language, files={"a": b"1", "d/b": b"2", "c": b"3"}) as box:
        result = await box.run(pick("", "import os; ") + "os.remove('a'); os.rename('d', 'e')")
        assert (result.files, result.removed) == ({"e/b": b"2"}, ["a", "d/b"])
        assert (await box.run("1")).removed == []


async def test_the_number_of_files_follows_the_disk_limit():
    given = {f"{n // 100}/{n}": b"" for n in range(10_100)}
    with pytest.raises(ValueError, match=r"limit of 10,000 files.*sandbox_disk.*Limits\(disk=\)"):
        Sandbox(files=given, limits=Limits(disk=10_000 * 4096))
    async with Sandbox("python", files=given) as box:
        result = await box.run(
            "import os; os.mkdir('d'); [os.rename(n, 'd/' + n) for n in names]",
            inputs={"names": [*map(str, range(101))]},
        )
    assert (result.error, len(result.files), len(result.removed)) == (None, 10_100, 10_100)


async def test_a_file_of_340_mb_goes_in_and_comes_out():
    data = bytes(range(256)) * (340 * MB // 256)
    async with Sandbox("python", files={"in": data}, limits=Limits(disk=400 * MB)) as box:
        result = await box.run("import os; os.rename('in', 'out'); open('out', 'ab').write(b'!')")
    assert len(result.files["out"]) == len(data) + 1 and result.files["out"].startswith(data)


async def test_the_standard_modules_for_files_work_and_temporary_files_stay_behind():
    code = """
import glob, os, pathlib, shutil, sqlite3, tempfile, zipfile
pathlib.Path('d/__pycache__').mkdir(parents=True)
shutil.copy2('a.txt', 'd')
shutil.copytree('d', 'e')
shutil.make_archive('e', 'zip', 'e')
shutil.rmtree('e')
pathlib.Path('d/__pycache__/cached').touch()
kept = tempfile.NamedTemporaryFile(delete=False)
with tempfile.TemporaryDirectory() as folder:
    shutil.move(shutil.copy('a.txt', folder), 'moved')
os.truncate('moved', 1)
db = sqlite3.connect('a.db')
db.executescript('pragma journal_mode=wal; create table t(n); insert into t values (7); vacuum')
[(n,)] = db.execute('select n from t')
db.close()
n, zipfile.ZipFile('e.zip').read('a.txt'), glob.glob('*/*.txt')
"""
    async with Sandbox("python", files={"a.txt": b"hi"}) as box:
        result = await box.run(code)
    assert (result.error, result.value) == (None, [7, b"hi", ["d/a.txt"]])
    assert sorted(result.files) == ["a.db", "d/a.txt", "e.zip", "moved"]
    assert result.files["moved"] == b"h"


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("local t = {} for l in io.lines('a') do t[#t + 1] = l end return t", ["1 2", "end"]),
        ("for a, b in io.lines('a', 'n', 'n') do return a + b end", 3),
        ("local f = io.open('a') f:seek('end', -3) return f:read(2, 'L', 'l')", ["en", "d", None]),
        ("local f <close> = io.open('a', 'a+') f:write(5):seek('set', 6) return f:read()", "d5"),
        ("io.open('no')", [None, "no: No such file or directory", 2]),
        ("pcall(io.lines, 'no')", [False, "cannot open file 'no' (No such file or directory)"]),
        ("local f = io.open('a') f:close() return io.type(f), io.type(1)", ["closed file", None]),
        ("io.output('o') io.write('x') io.close() io.input('o') return io.read('a')", "x"),
        ("select(3, io.open('../a'))", 13),
        ("io.popen == nil and getmetatable(io.stdout)", False),
    ],
)
async def test_luas_io_does_what_the_manual_says(code, value):
    async with Sandbox("lua", files={"a": b"1 2\nend"}) as box:
        result = await box.run(code)
    assert (result.error, result.value) == (None, value)


async def test_a_shelf_keeps_what_was_put_in_it():
    async with Sandbox("python", files={}) as box:
        await box.run("import shelve\nwith shelve.open('s') as shelf: shelf['n'] = [1]")
        assert (await box.run("shelve.open('s')['n']")).value == [1]


async def test_luas_standard_output_is_the_runs_output():
    async with Sandbox("lua", files={}) as box:
        assert (await box.run("io.write(1, 'a'):write('b'); print('c')")).output == "1abc\n"


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({"../a": b""}, ValueError, "leaves the working folder"),
        ({"/a": b""}, ValueError, "leaves the working folder"),
        ({"": b""}, ValueError, "not a name"),
        ({"a\0": b""}, ValueError, "not a name"),
        ({"a" * 256: b""}, ValueError, "too long"),
        ({"a": b"", "./a": b""}, ValueError, "used twice"),
        ({"a/b": b"", "a": b""}, ValueError, "both a file and a folder"),
        ({"a": bytes(60), "b": bytes(60)}, ValueError, "120 bytes.* limit of 100"),
        ({str(n): b"" for n in range(17)}, ValueError, "limit of 16 files"),
        ({"a": Path("no such file")}, ValueError, "cannot read no such file"),
        ({"a": "text"}, TypeError, r"Path\(...\) for a path"),
        ({1: b""}, TypeError, "must be text"),
        (["a"], TypeError, "must map names"),
    ],
)
def test_files_that_cannot_be_given_are_refused_with_the_cause(files, error, message):
    with pytest.raises(error, match=message):
        Sandbox(files=files, limits=Limits(disk=100))


def test_a_huge_file_a_pipe_and_a_link_out_of_a_folder_are_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**40)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/link").symlink_to("../huge")
    for name, cause in {"huge": "disk limit", "pipe": "not a regular", "folder": "a link"}.items():
        with pytest.raises(ValueError, match=cause):
            read_files({name: tmp_path / name}, MB)


async def test_the_folder_goes_when_its_sandbox_is_closed_or_collected():
    await no_guests()
    async with Sandbox("lua", files={"a/b": b""}) as box:
        await box.run("1")
        folder = folder_of_the_guest().parent
    assert not list(folder.parent.glob(f"*{folder.name}"))
    await no_guests()
    box = Sandbox("lua", files={"a/b": b""})
    await box.run("1")
    folder = folder_of_the_guest().parent
    del box
    gc.collect()
    await until(lambda: not list(folder.parent.glob(f"*{folder.name}")))


def host(program, folder):
    header = "import os, sys; from sandbox import Sandbox; box = Sandbox(files={'a': b'1'})\n"
    return subprocess.Popen(
        [sys.executable, "-u", "-W", "ignore::DeprecationWarning", "-c", header + program],
        env=os.environ | {"TMPDIR": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_the_folder_goes_after_its_host_is_killed(tmp_path):
    with host("print(box.run_sync('1').value); input()", tmp_path) as killed:
        assert killed.stdout.readline() == "1\n" and list(tmp_path.rglob("a"))
        killed.kill()
    wait_until(lambda: not list(tmp_path.iterdir()))


def test_the_next_host_removes_what_a_crash_of_every_process_left_and_nothing_else(tmp_path):
    program = "print(box.run_sync('1').value); input()"
    with host(program, tmp_path) as living, host(program, tmp_path) as killed:
        assert (living.stdout.readline(), killed.stdout.readline()) == ("1\n", "1\n")
        for child in psutil.Process(killed.pid).children():
            child.send_signal(signal.SIGKILL)
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.rglob("a"))) == 2
        with host("box.run_sync('1')", tmp_path):
            pass
        wait_until(lambda: len(list(tmp_path.iterdir())) == 1)
        assert len(list(tmp_path.rglob("a"))) == 1
        living.communicate("\n")
    assert not list(tmp_path.iterdir())


def test_a_forked_host_has_a_copy_of_the_files_and_leaves_the_folder_alone(tmp_path):
    program = """
append = "io.open('a', 'a'):write(%d):close()"
box.run_sync(append % 2)
if (child := os.fork()) == 0:
    print(box.run_sync(append % 3).files)
    box.close()
    sys.exit()
os.waitpid(child, 0)
print(box.run_sync(append % 4).files)
"""
    with host(program, tmp_path) as forking:
        assert forking.stdout.read() == "{'a': b'123'}\n{'a': b'124'}\n"
    assert not list(tmp_path.iterdir())
