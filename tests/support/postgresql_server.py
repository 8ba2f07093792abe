"""A PostgreSQL server of the tests' own, in a temporary folder and with no TCP port."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

_DEBIAN = Path("/usr/lib/postgresql")
"""Debian and Ubuntu keep the server's programs off the PATH."""
_PORT = 5432
"""Only names the socket."""
_SETTINGS = {"listen_addresses": "", "fsync": "off", "autovacuum": "off", "port": _PORT}


def find_programs():
    """Return the folder of the server's programs, or None if none is installed."""
    versions = sorted(_DEBIAN.glob("??/bin"), reverse=True)
    initdb = shutil.which(
        "initdb", path=os.pathsep.join([*os.get_exec_path(), *map(str, versions)])
    )
    return initdb and Path(initdb).resolve().parent


@contextlib.contextmanager
def start_server(programs):
    """Run a server, and yield the arguments with which psycopg connects to it."""
    with tempfile.TemporaryDirectory(prefix="pg") as folder:  # Only its owner can reach the socket.
        process = {"cwd": folder, "env": _without_settings(), "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            import pwd

            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            process |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        flags = ["--username=tester", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run([programs / "initdb", *flags, "data"], check=True, **process)
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        command, log = [programs / "postgres", "-D", "data", "-k", folder], Path(folder, "log")
        with (
            log.open("w") as stream,
            subprocess.Popen([*command, *settings], stderr=stream, **process) as server,
        ):
            try:
                while "ready" not in _read_status(folder):
                    if server.poll() is not None:
                        raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")
                    time.sleep(0.02)
                yield {"host": folder, "port": _PORT, "user": "tester", "dbname": "postgres"}
            finally:
                server.send_signal(signal.SIGQUIT)


def connect(address):
    """Connect to a server from `start_server`, whatever the environment says of other servers."""
    import psycopg

    with mock.patch.dict(os.environ, _without_settings(), clear=True):
        return psycopg.connect(**address, autocommit=True, prepare_threshold=None)


def _without_settings():
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")}


def _read_status(folder):
    with contextlib.suppress(FileNotFoundError):
        return Path(folder, "data", "postmaster.pid").read_text().split()
    return []
