"""A store in a directory, which may be on a shared file system."""

import contextlib
import errno
import os
import re

from tensorwire._base import sha256
from tensorwire.stores._base import Store


class FileStore(Store):
    """One file for each key, in the directory `path`, which is made on the first `set`.

    If `path` is an existing file, the directory is `path + ".d"`. With `private`, only this user
    can read what is written; otherwise the umask decides.
    """

    def __init__(self, path: str | os.PathLike[str], *, private: bool = True) -> None:
        path = os.fsdecode(path)
        if not path or "\0" in path:
            raise ValueError(f"{path!r} is not a path for a file store")
        path = os.path.abspath(path)
        self._directory = path + ".d" if os.path.isfile(path) else path
        self._mode = 0o700 if private else 0o777

    def _path(self, key: str) -> str:
        digest = sha256.digest(key.encode(errors="surrogatepass")).hex()[:32]
        readable = re.sub(r"[^A-Za-z0-9]", "_", key[:80])
        return os.path.join(self._directory, f"{readable}-{digest}")

    def _set(self, key: str, value: bytes) -> None:
        os.makedirs(self._directory, self._mode, exist_ok=True)
        draft = os.path.join(self._directory, f".draft-{os.urandom(8).hex()}")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(draft, flags, self._mode & 0o666), "wb") as file:
                file.write(value)
            os.replace(draft, self._path(key))
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _get(self, key: str) -> bytes | None:
        try:
            # Opening the directory makes an NFS client revalidate its cached "no such file".
            with contextlib.suppress(PermissionError):
                os.close(os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY))
            with open(self._path(key), "rb") as file:
                return file.read()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise
