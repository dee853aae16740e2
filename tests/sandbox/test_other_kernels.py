"""Machines that have no Landlock, an early version of it, or few processes to spare.

Each test runs a program of its own, because a process cannot get back what it has given up.
"""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.sandbox.test_packages import installed
from tests.servers import unavailable
from tests.users import as_an_ordinary_user

NO_LANDLOCK = """
import errno, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
rules.load()
"""
RUN = """
import json, sys
from sandbox import Limits, Sandbox

def report(box, *snippets, **inputs):
    for code in snippets:
        result = box.run_sync(code, inputs=inputs)
        error = result.error and f"{result.error.kind}: {result.error.message}"
        print(json.dumps(error or [result.value, result.output, len(result.images)]))
"""
DOCTOR = """
from orchestrator._cli.main import app
app(["doctor"])
"""
GVISOR = ["runsc", "--network=none", "do"]
# A ruleset that names only an earlier version's rights behaves as that version does. So it is
# enough to give the product that version's number.
EARLIER_LANDLOCK = """
#define _GNU_SOURCE
#include <dlfcn.h>
long syscall(long number, long a, long b, long c, long d, long e, long f) {
  long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
  return number == 444 && c == 1 ? VERSION : real(number, a, b, c, d, e, f);
}
"""


def output_of(program, launcher=(), **options):
    command = [*launcher, sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, input="", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def outcomes(machine, program, launcher=(), **options):
    """Return each snippet's error, or else its value, its output and the number of its images."""
    output = output_of(machine + RUN + textwrap.dedent(program), launcher, **options)
    return [json.loads(line) for line in output.splitlines()]


def without_landlock(snippets, **options):
    program = f"with Sandbox('python', **{options!r}) as box: report(box, *{list(snippets)!r})"
    return outcomes(NO_LANDLOCK, program)


TABLE = "import io, numpy as np, pandas as pd; df = pd.DataFrame({'n': [1, 2], 'k': ['a', 'b']})"


def test_without_landlock_dataframes_work_with_the_parts_that_they_load_late():
    installed("pyarrow")
    values = {
        f"{TABLE}; df.to_csv()": ",n,k\n0,1,a\n1,2,b\n",
        "df.to_dict('records')": [{"n": 1, "k": "a"}, {"n": 2, "k": "b"}],
        "df.to_html()[:6]": "<table",
        "np.fft.fft([1, 2]).real.tolist()": [3, -1],  # a native module
        "pd.read_parquet(io.BytesIO(df.to_parquet())).equals(df)": True,  # Arrow's threads
        "import pyarrow; pyarrow.table(df).group_by('k').aggregate([]).num_rows": 2,
    }
    *results, printed, too_large, restored = without_landlock(
        [*values, "print(df)", "'x' * 10**10", "df.to_csv()"], dataframes=True
    )
    assert results == [[value, "", 0] for value in values.values()]
    assert printed == [None, "   n  k\n0  1  a\n1  2  b\n", 0]
    assert too_large.startswith("memory") and restored == results[0]


def test_without_landlock_a_chart_is_the_same_as_with_it():
    installed("matplotlib")
    code = """
import hashlib, io, matplotlib.pyplot as plt
plt.style.use('ggplot'); plt.contourf([[1, 2], [3, 4]]); plt.title('é $x^2$', weight='bold')
files = {kind: io.BytesIO() for kind in ('png', 'jpg', 'pdf', 'svg')}
for kind, file in files.items(): plt.savefig(file, format=kind)
hashlib.sha256(files['png'].getvalue()).hexdigest()
"""
    program = f"with Sandbox('python', allow_imports=['matplotlib']) as box: report(box, {code!r})"
    [chart] = outcomes(NO_LANDLOCK, program)
    assert chart[1:] == ["", 1] and [chart] == outcomes("", program)


def test_without_landlock_a_dataframes_methods_get_the_packages_that_they_import():
    installed("jinja2", "matplotlib", "pyarrow", "scipy")
    snippets = [f"{TABLE}; df.n.plot.kde(); 1", "df.to_latex()[:15]"]
    results = without_landlock(snippets, dataframes=True)
    assert results == [[1, "", 1], ["\\begin{tabular}", "", 0]]


def test_without_landlock_what_cannot_work_names_the_cause():
    installed("pyarrow")
    snippets = [
        f"{TABLE}; df.to_csv('a.csv')",
        "open('a', 'w')",
        "import tempfile; tempfile.TemporaryFile()",
        "import pyarrow.compute as c; c.assume_timezone(pd.Timestamp('2024'), 'Asia/Tokyo')",
    ]
    for error in without_landlock(snippets, dataframes=True):
        assert "kernel has no Landlock" in error and "files=" not in error


def test_without_landlock_the_host_reads_an_allowed_package_and_nothing_beside_it(tmp_path):
    (package := tmp_path / "shop").mkdir()
    (package / "parts").mkdir()
    (package / "parts/late.py").write_text("n = 7")
    (package / "prices.txt").write_text("0123456789" * 100_000)
    (package / "__init__.py").write_text(
        "import os, pathlib\n"
        "def read(name): return pathlib.Path(__path__[0], name).read_text()\n"
        "def names(): return [e.name for e in os.scandir(__path__[0]) if e.is_file()]\n"
        "def write(): open(__path__[0] + '/prices.txt', 'w')\n"
    )
    for name in ("secret", "shop.env"):
        (tmp_path / name).write_text("#" * 1000)
    (package / "link").symlink_to(tmp_path / "secret")
    os.mkfifo(package / "pipe")
    program = """
        from sandbox._wire.messages import ReadFile, frame
        from tests.sandbox.test_standard_library import ASK
        with Sandbox("python", allow_imports=["os", "shop"]) as box:
            report(
                box,
                "import os, shop.parts.late; shop.parts.late.n",
                "shop.read('prices.txt') == '0123456789' * 100_000",
                "shop.names()",
                "shop.write()",
                "os.open(shop.__file__, os.O_RDONLY)",
            )
            for ending in ("/link", "/pipe", "/../secret", "/..", ".env", "/\\0"):
                report(box, ASK, request=frame(ReadFile(f"{sys.path[0]}/shop{ending}")))
    """
    machine = f"{NO_LANDLOCK}import sys; sys.path.insert(0, {str(tmp_path)!r})"
    module, text, names, writing, opening, *replies = outcomes(machine, program)
    assert (module[0], text[0], names[0]) == (7, True, ["__init__.py", "prices.txt"])
    assert "PermissionError" in writing and "PermissionError" in opening
    assert [size < 50 for size, _, _ in replies] == [True] * 6


def test_without_landlock_arrows_threads_are_confined_too():
    installed("pyarrow")
    program = """
        import pathlib
        with Sandbox("python", dataframes=True) as box:
            pid = box.run_sync("import os; os.getpid()").value
            for task in ("/proc/self", *pathlib.Path(f"/proc/{pid}/task").iterdir()):
                status = pathlib.Path(task, "status").read_text()
                print(status.split("Seccomp_filters:")[1].split()[0])
    """
    host, *threads = outcomes(NO_LANDLOCK, program)
    assert threads == [host + 1] * 3


def test_without_landlock_doctor_says_what_will_not_work():
    [note] = [line for line in output_of(NO_LANDLOCK + DOCTOR).splitlines() if line[:2] != "ok"]
    assert note.startswith("note  Landlock: missing") and "working folder" in note


@pytest.fixture(scope="module")
def gvisor():
    if not shutil.which("runsc"):
        unavailable("gVisor is not installed: `runsc` is not on the PATH")
    trial = subprocess.run([*GVISOR, "true"], capture_output=True, text=True, input="")
    if trial.returncode:
        unavailable(f"gVisor cannot start here: {trial.stderr.strip()[-200:]}")
    return GVISOR


def test_under_gvisor_snippets_run_within_their_limits(gvisor):
    program = """
        for language, spin, grow in [
            ("lua", "while true do end", "return #string.rep('x', 2^29)"),
            ("python", "while True: pass", "len('x' * 2**29)"),
        ]:
            trials = [({}, "6 * 7"), ({"timeout": 0.5}, spin), ({"cpu": 0.2}, spin), ({}, grow)]
            for limits, code in trials:
                with Sandbox(language, limits=Limits(**limits)) as box:
                    report(box, code)
    """
    results = outcomes("", program, gvisor)
    for answer, late, busy, large in (results[:4], results[4:]):
        assert answer[0] == 42 and large.startswith("memory")
        assert "timeout of 0.5 s" in late and "0.2 s of CPU time" in busy


def test_under_gvisor_dataframes_and_charts_work(gvisor):
    installed("matplotlib", "pyarrow")
    program = """
        import pandas as pd
        with Sandbox("python", dataframes=True, limits=Limits(timeout=60)) as box:
            parquet = "import io, pandas as pd; pd.read_parquet(io.BytesIO(df.to_parquet())).size"
            report(box, "print(df)", parquet, "df.plot(); 1", df=pd.DataFrame({"n": [1, 2]}))
    """
    results = outcomes("", program, gvisor)
    assert results == [[None, "   n\n0  1\n1  2\n", 0], [2, "", 0], [1, "", 1]]


def test_under_gvisor_doctor_finds_every_way_out_blocked(gvisor):
    report = output_of(DOCTOR, gvisor)
    assert report.count(": blocked") == 6 and "note  Landlock: missing" in report


@pytest.fixture
def landlock(tmp_path):
    """Return the lines with which a program's fork servers find a certain version of Landlock."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")

    def of_version(version):
        library, python = tmp_path / "landlock.so", tmp_path / "python"
        build = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", "-o", library, "-xc", "-"]
        subprocess.run(build, input=EARLIER_LANDLOCK, text=True, check=True)
        python.write_text(f'#!/bin/sh\nLD_PRELOAD="{library}" exec "{sys.executable}" "$@"')
        python.chmod(0o700)
        return f"import sys; sys.executable = {str(python)!r}"

    return of_version


@pytest.mark.parametrize("version", [1, 2])
def test_an_early_landlock_truncates_in_the_folder_and_nowhere_else(landlock, version, tmp_path):
    (outside := tmp_path / "outside").write_text("kept")
    program = f"""
        with Sandbox("python", files={{"a": b"12345"}}, allow_imports=["ctypes"]) as box:
            report(
                box,
                "import ctypes, os; os.truncate('a', 2); open('a').read()",
                "os.truncate(outside, 0)",
                "ctypes.CDLL(None).truncate(outside.encode(), 0)",
                "os.truncate('missing', 0)",
                outside={str(outside)!r},
            )
    """
    inside, in_python, in_c, missing = outcomes(landlock(version), program)
    assert inside[0] == "12" and "FileNotFoundError" in missing
    assert "PermissionError" in in_python and in_c[0] == -1 and outside.read_text() == "kept"


def test_on_the_first_landlock_a_rename_between_folders_names_the_kernel(landlock):
    program = """
        files = {"a": b"1", "inner/b": b"2"}
        with Sandbox("lua", files=files) as box:
            report(box, "assert(os.rename('a', 'inner/a'))")
        with Sandbox("python", files=files) as box:
            report(
                box,
                "import os, pathlib, shutil; os.rename('a', 'inner/a')",
                "pathlib.Path('a').replace('inner/a')",
                "os.rename('a', 'c'); shutil.move('c', 'inner'); open('inner/c').read()",
            )
    """
    *errors, moved = outcomes(landlock(1), program)
    assert ["Before Linux 5.19" in error for error in errors] == [True] * 3
    assert moved[0] == "1"


def test_on_the_first_landlock_doctor_says_what_will_not_work(landlock):
    [note] = [line for line in output_of(landlock(1) + DOCTOR).splitlines() if line[:2] != "ok"]
    assert note.startswith("note  Landlock: its first version") and "rename" in note


def test_at_the_limit_on_processes_reading_parquet_fails_with_the_cause():
    installed("pyarrow")
    # The user may have any number of other processes, so the limit is lowered for this sandbox.
    program = """
        import os, psutil, resource
        with Sandbox("python", dataframes=True) as box:
            setup = "import os, pandas as pd; pd.DataFrame([1]).to_parquet('a'); os.getpid()"
            guest = box.run_sync(setup).value
            for process in psutil.Process(guest).parent().children():
                if os.getpgid(process.pid) == guest:
                    process.rlimit(resource.RLIMIT_NPROC, (1, 1))
            report(box, *["len(pd.read_parquet('a'))"] * 2)
    """
    error, in_a_new_guest = outcomes("", program, as_an_ordinary_user([]))
    assert error.startswith("crashed") and "limit on processes" in error
    assert in_a_new_guest[0] == 1
