"""A PostgreSQL server of the test's own, on loopback, that asks for a password."""

import os
import shutil
import socket
import subprocess
from importlib.util import find_spec
from pathlib import Path

PASSWORD = "SECRET"
# PostgreSQL refuses to run as root.
_USER = {"user": "nobody", "extra_groups": []} if os.name == "posix" and os.geteuid() == 0 else {}


def programs():
    """On PATH, or where Debian keeps them."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


def why_no_postgres():
    if not programs():
        return "PostgreSQL's server programs are not installed: initdb is not on PATH"
    return None if find_spec("psycopg2") else "psycopg2 is not installed; `make test-all` installs it"


class Postgres:
    def __init__(self, folder):
        self.folder = Path(folder)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.uri = f"postgresql+psycopg2://ada:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(PASSWORD)
        if _USER:
            shutil.chown(self.folder, _USER["user"])
        flags = ["--username=ada", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        assert self._run("initdb", "data", "--no-sync", *flags) == 0, (self.folder / "log").read_text()

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k '' -F"
        assert self._run("pg_ctl", "start", "-D", "data", "-o", settings) == 0, (self.folder / "log").read_text()

    def stop(self):
        """At once, in the middle of any transaction."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def execute(self, *statements):
        import psycopg2

        connection = psycopg2.connect(self.uri.replace("+psycopg2", ""))
        connection.autocommit = True
        with connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
        return connection

    def _run(self, program, *words):
        with (self.folder / "log").open("a") as log:
            return subprocess.call([programs() / program, *words], cwd=self.folder, stdout=log, stderr=log, **_USER)
