"""Runs a PostgreSQL server for the tests. It listens on loopback and asks for a password."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from node.operator.deploy import free_ports
from tests.waiting import wait_for

PASSWORD = "open-sesame"


class Postgres:
    def __init__(self, folder):
        self._port = str(free_ports(1)[0])
        self.url = f"postgresql://books:{PASSWORD}@127.0.0.1:{self._port}/postgres"
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        initdb = debian[-1] if debian else shutil.which("initdb")
        assert initdb, "These tests need PostgreSQL. Run `sudo apt-get install postgresql`."
        self._tools = Path(initdb).parent
        self._how = {"cwd": folder, "stdout": subprocess.DEVNULL}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            self._how |= {"user": "nobody", "extra_groups": []}
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        options = ["--username=books", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        subprocess.run(
            [initdb, *options, "--no-locale", "-E", "UTF8", "data"], check=True, **self._how
        )

    def start(self):
        place = ["-h", "127.0.0.1", "-p", self._port]
        command = [self._tools / "postgres", "-D", "data", "-F", "-k", "", *place]
        self._process = subprocess.Popen(command, **self._how)
        wait_for(lambda: subprocess.call([self._tools / "pg_isready", "-q", *place]) == 0, 30)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(30)


@contextmanager
def running_postgres():
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()
