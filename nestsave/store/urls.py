"""A place in a store that fsspec reaches."""

import datetime
import errno
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Self

from nestsave.store.credentials import scrubbed, without_credentials
from nestsave.store.local import Place, Status
from nestsave.text import plain

# Of a chain like simplecache::zip://a/b::s3://c, only the first URL has the path that names our file.
_PARTS = re.compile(r"(.*?://)(.*?)((?:\?|::).*)?", re.DOTALL)
_ERRNOS: dict[type[Exception], int] = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    TimeoutError: errno.ETIMEDOUT,
    NotImplementedError: errno.ENOTSUP,
}
# Other synchronous stores, such as FTP and SFTP, talk over one connection, which threads cannot use at once.
_THREAD_SAFE = ("hf", "hdfs", "memory")
_TURN = threading.RLock()
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")
_VERSION_FIELDS = ("ETag", "etag", "generation")


class Url(Place):
    """Each call asks the store: fsspec's cached listings would hide what other processes write."""

    is_local = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.name = self.path = without_credentials(url)
        self._url, self._options = url, dict(options)
        parts = _PARTS.fullmatch(url)
        assert parts is not None
        self._scheme, self._key, self._suffix = parts.groups("")
        self._connection: tuple[int, Any, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    @property
    def basename(self) -> str:
        return posixpath.basename(self._key)

    def _at(self, key: str) -> Self:
        return type(self)(f"{self._scheme}{key}{self._suffix}", self._options)

    def join(self, name: str) -> Self:
        return self._at(posixpath.join(self._key, name))

    def parent(self) -> Self:
        return self._at(posixpath.dirname(self._key))

    def absolute(self) -> Self:
        return self

    resolved = absolute

    @contextmanager
    def store(self) -> Iterator[tuple[Any, str]]:
        """The file system and the path in it. Whatever it raises becomes an `OSError` that names this URL."""
        try:
            if self._connection is None or self._connection[0] != os.getpid():  # a connection does not survive a fork
                self._connection = (os.getpid(), *self._connect())
            _, store, path = self._connection
            with nullcontext() if is_object_store(store) or store.protocol in _THREAD_SAFE else _TURN:
                yield store, path
        except MemoryError:
            raise
        except Exception as error:
            raise self._explained(error) from None  # the original may hold credentials

    def _connect(self) -> tuple[Any, str]:
        try:
            import fsspec
        except ImportError:
            raise ModuleNotFoundError("a URL needs fsspec; run pip install 'nestsave[fsspec]'") from None
        others = set(fsspec.available_protocols()) - set(re.findall(r"(\w+):[:/]", self._url))
        # Options may be grouped by protocol, for a call with two URLs. fsspec changes the groups that it is given.
        options = {
            name: value.copy() if type(value) is dict else value
            for name, value in self._options.items()
            if not (name in others and isinstance(value, Mapping))
        }
        return fsspec.core.url_to_fs(self._url, **options)

    def _explained(self, error: Exception) -> Exception:
        said = getattr(error, "strerror", None) or str(error)
        said = plain(" ".join(scrubbed(str(said), self._url, self._options).split()), 400)
        if isinstance(error, ImportError):
            return ModuleNotFoundError(f"{self.name}: {said}", name=error.name)
        if isinstance(error, ValueError) and self._connection is None:
            return ValueError(f"{self.name}: {said}")
        # Over HTTP, fsspec reports every failure to learn about a file as a missing file.
        if isinstance(error, FileNotFoundError) and isinstance(cause := error.__cause__, ConnectionError):
            return self._explained(cause)
        number = next((number for kind, number in _ERRNOS.items() if isinstance(error, kind)), None)
        if getattr(error, "status", None) in (401, 403):
            number = errno.EACCES
        if number is None:
            kind = "" if type(error) is OSError else f"{type(error).__name__}: "
            return OSError(getattr(error, "errno", None) or errno.EIO, kind + said, self.name)
        # Many stores say only the path.
        is_news = said and self.basename not in said.rsplit("/", 1)[-1] and said != os.strerror(number)
        return OSError(number, os.strerror(number) + (f" ({said.rstrip('.')})" if is_news else ""), self.name)

    def _ask(self, question: Callable[[Any, str], Any]) -> Any:
        with self.store() as (store, path):
            store.invalidate_cache(path)
            return question(store, path)

    def _info(self) -> dict[str, Any]:
        return self._ask(lambda store, path: store.info(path))

    def _kind(self) -> str | None:
        try:
            return self._info()["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_directory(self) -> bool:
        return self._ask(lambda store, path: not is_web(store) and store.isdir(path))

    def is_file(self) -> bool:
        return self._kind() == "file"

    def status(self) -> Status:
        return _status(self._info())

    def require_replaceable(self) -> None:
        with suppress(PermissionError):  # some may write and not list
            if not self.basename or self.is_directory():
                raise IsADirectoryError(errno.EISDIR, "Is a directory; give the path of a file", self.name)

    def _listing(self) -> dict[str, dict[str, Any]]:
        try:
            path, entries = self._ask(lambda store, path: (path.strip("/"), store.ls(path, detail=True)))
        except FileNotFoundError:
            return {}
        # A store lists a file as itself, and may list a marker for the directory.
        inside = [entry for entry in entries if entry["name"].strip("/") != path]
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}

    def names(self) -> list[str]:
        return list(self._listing())

    def files(self, pattern: re.Pattern[str] | None = None) -> dict[str, Status]:
        found = ((name, entry) for name, entry in self._listing().items() if entry["type"] == "file")
        return {name: _status(entry) for name, entry in found if pattern is None or pattern.fullmatch(name)}

    def fetch(self, start: int, stop: int) -> bytes:
        """One range request. It gives less past the end, and the whole file from a server that ignores ranges."""
        try:
            with self.store() as (store, path):
                if store.async_impl and not self._suffix and "/" not in self._key.strip("/"):  # a bucket
                    raise IsADirectoryError
                return store.cat_file(path, start=start, end=stop)
        except OSError as error:
            # Each store has its own way to refuse a range that starts past the end.
            if re.search(r"(?i)range|\b416\b", error.strerror or "") and self.status().size <= start:
                return b""
            raise

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda store, path: store.rm_file(path))

    def make_directory(self) -> None:
        if self.is_file():  # it would hide whatever is saved under its name
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.name)
        with self.store() as (store, path):
            if not is_object_store(store):  # which has no directories, and would make a bucket of a misspelt name
                store.makedirs(path, exist_ok=True)

    def sync(self) -> None:
        """What a store has accepted is durable."""


def is_web(store: Any) -> bool:
    """To fsspec, any page is a directory of its links, and listing a file downloads it."""
    return "http" in store.protocol


def is_object_store(store: Any) -> bool:
    """Whether an upload shows only once it is complete. Those of S3, GCS and Azure, the asynchronous stores, do."""
    while (inner := vars(store).get("fs")) is not None and hasattr(inner, "async_impl"):  # a cache, or a prefix
        store = inner
    return store.async_impl


def _status(info: dict[str, Any]) -> Status:
    time = next((info[field] for field in _TIME_FIELDS if info.get(field)), None)
    seconds = time.timestamp() if isinstance(time, datetime.datetime) else time if isinstance(time, int | float) else 0
    tag = next((info[field] for field in _VERSION_FIELDS if info.get(field)), None)
    return Status(info["size"] or 0, int(seconds * 1e9), tag or (seconds if seconds % 1 else None))
