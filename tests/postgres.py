"""A PostgreSQL server of the tests' own, on loopback: `from tests.postgres import postgres`."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


class Postgres:
    def __init__(self, folder, settings):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
        self._programs = debian[-1] if debian else Path()
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._folder, self.port, self._serials = folder, free_port(), itertools.count()
        self._options = f"-c listen_addresses=127.0.0.1 -p {self.port} -k {folder} {settings}"
        self.url = f"postgresql://test@127.0.0.1:{self.port}"
        if self._user:
            shutil.chown(folder, self._user)

    def _call(self, program, *arguments):
        command = [self._programs / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, check=True, user=self._user, cwd=self._folder)

    def _run(self, *arguments):
        self._call("pg_ctl", "--silent", *arguments)

    def initialise(self):
        self._run("initdb", "-o", "--no-sync --auth=trust -U test --encoding=UTF8 --no-locale")

    def replicate(self, primary):
        """Become a streaming replica, in place of whatever was here."""
        shutil.rmtree(f"{self._folder}/data", ignore_errors=True)
        options = "--write-recovery-conf --checkpoint=fast --no-sync --no-manifest"
        self._call("pg_basebackup", "-d", primary.url, *options.split())

    def start(self):
        self._run("start", "-l", f"{self._folder}/log", "-o", self._options)

    def crash(self):
        """End every process at once, so that the next start must recover from the WAL."""
        self._run("stop", "-m", "immediate")

    def execute(self, statement):
        """The first value that a statement gives, if it gives any."""
        import psycopg

        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as db:
            cursor = db.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not self.execute(f"SELECT {condition}"):
            assert time.monotonic() < deadline, f"never true: {condition}"
            time.sleep(0.02)

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"d{self.port}_{next(self._serials)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return f"{self.url}/{name}"


class Cluster:
    """A primary and its asynchronous replica, which swap roles at each failover."""

    def __init__(self, primary, replica):
        self._primary, self._replica = primary, replica

    def new_database(self):
        """The URL of an empty database, with both hosts in it."""
        server, _, name = self._primary.new_database().rpartition("/")
        return f"{server},127.0.0.1:{self._replica.port}/{name}"

    def crash(self):
        self._primary.crash()

    def start(self):
        self._primary.start()

    def wait_for_replica(self):
        position = self._primary.execute("SELECT pg_current_wal_flush_lsn()")
        self._replica.wait_until(f"pg_last_wal_replay_lsn() >= '{position}'")

    def stop_replication(self):
        """The replica has all commits from before this call, and will get none from after it."""
        self.wait_for_replica()
        self._replica.execute("ALTER SYSTEM SET primary_conninfo = ''")
        self._replica.execute("SELECT pg_reload_conf()")
        self._replica.wait_until("NOT EXISTS (SELECT FROM pg_stat_wal_receiver)")

    def fail_over(self):
        """Lose the primary, promote the replica, and replicate it. Returns the time of the loss."""
        self.crash()
        lost = time.time()
        self._primary, self._replica = self._replica, self._primary
        self._primary.execute("SELECT pg_promote()")
        self._replica.replicate(self._primary)
        self._replica.start()
        return lost


@contextmanager
def running_postgres(settings="", primary=None):
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder, settings)
        if primary:
            server.replicate(primary)
        else:
            server.initialise()
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextmanager
def replicated_postgres(settings=""):
    settings += " -c wal_keep_size=256MB -c wal_retrieve_retry_interval=100ms"
    with running_postgres(settings) as primary, running_postgres(settings, primary) as replica:
        yield Cluster(primary, replica)


@pytest.fixture(scope="session")
def postgres():
    """It skips fsync, which only a crash of the machine would show."""
    with running_postgres("-c fsync=off") as server:
        yield server
