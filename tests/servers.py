"""Starts and stops the tests' own PostgreSQL and Temporal servers, on the loopback address."""

import atexit
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url

from orchestrator._store import format
from orchestrator._store.tables import metadata
from tests.processes import wait_until
from tests.store.helpers import connected

_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# PostgreSQL refuses to run as root.
_USER = {"user": "nobody"} if os.geteuid() == 0 else {}


def points_elsewhere(variable):
    """Whether an environment variable could lead a test to a server that is not its own."""
    ours = variable in ("ORCHESTRATOR_MODEL", "ORCHESTRATOR_STORE")
    keys = variable.endswith(("_API_KEY", "_BASE_URL", "_AUTH_TOKEN"))
    return ours or keys or variable.startswith(("TEMPORAL_", "PG"))


def clean_environment():
    return {name: value for name, value in os.environ.items() if not points_elsewhere(name)}


def program(name, product):
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([os.environ["PATH"], *map(str, debians), "/usr/sbin"])
    if found := shutil.which(name, path=path):
        return Path(found).resolve()
    return unavailable(f"{product} is not installed: `{name}` is not on the PATH")


def unavailable(reason):
    (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(reason)


def free_port():
    """A port that refuses connections until a server is told to listen on it.

    A socket stays bound to it, without listening, for as long as this process lives. The kernel
    therefore never gives the port to a parallel test, even while its server is down.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    atexit.register(holder.close)
    return holder.getsockname()[1]


def _is_listened_on(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def give_to_postgres(folder):
    if _USER:
        shutil.chown(folder, **_USER)


class Postgres:
    """A PostgreSQL server in a temporary folder.

    Without `fsync` its data still survives `crash`, because the operating system keeps running.
    Only the benchmarks turn it on, and autovacuum with it, to measure what a real deployment pays.
    """

    def __init__(self, *, fsync=False):
        self._settings = [] if fsync else ["-c", "fsync=off", "-c", "autovacuum=off"]
        self._bin = program("initdb", "PostgreSQL").parent
        self._port = free_port()
        self._names = itertools.count()
        self._lent = None

    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="postgres-")
        give_to_postgres(self._folder)
        initdb = [self._bin / "initdb", "-D", self._folder, "-U", "test", "-A", "trust", "-N"]
        subprocess.run([*initdb, "-E", "UTF8", "--no-locale"], check=True, **self._options)
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        place = ["-D", self._folder, "-h", "127.0.0.1", "-p", str(self._port), "-k", ""]
        command = [self._bin / "postgres", *place, *self._settings]
        self._process = subprocess.Popen(command, **self._options)
        wait_until(self._answers, 60)

    def crash(self):
        # SIGQUIT stops it without a checkpoint, so it has to recover at its next start.
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def url(self, database):
        return f"postgresql://test@127.0.0.1:{self._port}/{database}"

    def execute(self, *statements, on="postgres"):
        with psycopg.connect(self.url(on), autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def new_database(self, options=""):
        name = f"test_{next(self._names)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def emptied_store(self):
        """Return the URL of a store that has its tables, and no rows. It ends at the next call.

        Making a database and its tables takes longer than most tests, so one is used again and
        again. It gets a new name each time, so that no client of an earlier test can reach it.
        """
        if self._lent is None:
            with connected(url := self.new_database()) as connection:
                format.migrate(connection)
        else:
            old, new = self._lent, f"test_{next(self._names)}"
            self.execute(
                f"ALTER DATABASE {old} ALLOW_CONNECTIONS false",
                f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{old}'",
                f"ALTER DATABASE {old} RENAME TO {new}",
                f"ALTER DATABASE {new} ALLOW_CONNECTIONS true",
            )
            url = self.url(new)
            self.execute(f"TRUNCATE {', '.join(metadata.tables)} RESTART IDENTITY", on=new)
        self._lent = make_url(url).database
        return url

    @property
    def _options(self):
        return {"cwd": self._folder, "env": clean_environment(), **_USER, **_QUIET}

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL exited"
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True


@contextmanager
def pgbouncer(url, mode):
    """Put PgBouncer in front of a database, and yield the URL that leads through it."""
    binary, port, direct = program("pgbouncer", "PgBouncer"), free_port(), make_url(url)
    with tempfile.TemporaryDirectory() as folder:
        give_to_postgres(folder)
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={direct.port} user=test\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\n"
        )
        with subprocess.Popen([binary, "pgbouncer.ini"], cwd=folder, **_USER, **_QUIET) as server:

            def listens():
                assert server.poll() is None, "PgBouncer exited"
                return _is_listened_on(port)

            try:
                wait_until(listens, 60)
                yield str(direct.set(port=port))
            finally:
                server.kill()


@contextmanager
def temporal():
    binary, port = program("temporal", "Temporal's CLI"), free_port()
    environment = clean_environment() | {"GOGC": "400"}  # fewer collections, in more memory
    address, options = f"127.0.0.1:{port}", {"env": environment, **_QUIET}
    command = [binary, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "-p", str(port)]
    probe = [binary, "workflow", "count", "--address", address, "--disable-config-file"]
    with subprocess.Popen(command, **options) as server:

        def answers():
            assert server.poll() is None, "Temporal exited"
            return _is_listened_on(port) and subprocess.run(probe, **options).returncode == 0

        try:
            wait_until(answers, 60)
            server.address = address
            yield server
        finally:
            server.kill()
