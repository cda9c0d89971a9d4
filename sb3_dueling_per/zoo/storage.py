"""Opens a study's storage, and keeps its password out of everything that is printed or saved."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

PASSWORD_VARIABLE = "DUELING_PER_STORAGE_PASSWORD"

_passwords: dict[str, str] = {}  # by the URL that `hide_password` returned


def get_default_storage(log_directory: str, algo: str) -> str:
    """Return the path of the journal that holds the studies of `algo`."""
    return str(Path(log_directory, algo, "studies.log"))


def hide_password(storage: str) -> str:
    """Return the URL `storage` without its password, and remove the password from `sys.argv` and `os.environ`."""
    if storage.endswith(".log"):
        return storage
    try:
        url = make_url(storage)
    except ArgumentError, ValueError:
        url = None
    if url is None or storage.partition("?")[0].count("@") > 1:
        raise SystemExit(
            "--storage must be a file that ends in .log, or a database URL with special characters percent-encoded"
        )
    environment_password = os.environ.pop(PASSWORD_VARIABLE, None)
    password = url.password or url.query.get("password") or environment_password
    if password is None or url.get_backend_name() == "sqlite":
        return storage
    public_url = url._replace(password=None).difference_update_query(["password"]).render_as_string()
    _passwords[public_url] = str(password)
    for argv in (sys.argv, sys.orig_argv):
        argv[:] = [argument.replace(storage, public_url) for argument in argv]
    return public_url


def get_worker_environment(public_url: str | None) -> dict[str, str]:
    """Return the environment variables with which a worker process can open `public_url`."""
    return {PASSWORD_VARIABLE: _passwords[public_url]} if public_url in _passwords else {}


def open_storage(storage: str) -> BaseStorage:
    """Open a journal file, if `storage` ends in `.log`, or else a database URL."""
    if storage.endswith(".log"):
        return _JournalStorage(Path(storage).resolve())
    for delay_seconds in (0.5, 1):  # workers that start together race to create the tables
        try:
            return _DatabaseStorage(storage)
        except DBAPIError, RuntimeError:
            time.sleep(delay_seconds)
    return _DatabaseStorage(storage)


class _ZooStorage:
    """Lets an open storage replace the string in `ExperimentManager.storage`."""

    _location: str

    def endswith(self, _suffix: str) -> bool:
        """Make the zoo pass this object to Optuna, and not open a journal of its own."""
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the location: the zoo's report contains the study's storage."""
        return open_storage, (self._location,)


class _DatabaseStorage(_ZooStorage, RDBStorage):
    def __init__(self, url: str) -> None:
        self._location = public_url = hide_password(url)
        connect_args = {"password": _passwords[public_url]} if public_url in _passwords else {}
        super().__init__(public_url, engine_kwargs={"connect_args": connect_args})


class _JournalStorage(_ZooStorage, JournalStorage):
    def __init__(self, path: Path) -> None:
        self._location = str(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(JournalFileBackend(str(path), _JournalLock(path)))  # type: ignore[arg-type]


class _JournalLock:
    """A write lock that the operating system releases if its process is killed, unlike Optuna's lock files."""

    def __init__(self, journal_path: Path) -> None:
        self._journal_path, self._lock = journal_path, FileLock(f"{journal_path}.flock")

    def acquire(self) -> bool:
        """Lock the journal, and remove a partial last record, which would corrupt the next one."""
        self._lock.acquire()
        try:
            with self._journal_path.open("r+b") as journal:
                journal.seek(max(journal.seek(0, os.SEEK_END) - 1, 0))
                if journal.read(1) not in (b"", b"\n"):
                    journal.seek(0)
                    journal.truncate(journal.read().rfind(b"\n") + 1)
        except BaseException:
            self._lock.release()
            raise
        return True

    def release(self) -> None:
        self._lock.release()
