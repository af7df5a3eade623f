"""Files and folders in object storage, with the few methods of `Path` that driftcal needs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from driftcal.core.extras import needs_extra

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z\d+.-]+)://?(?P<bucket>[^/]*)(?P<key>.*)", re.S)
_SCHEMES = "s3", "s3a", "gs", "az", "abfs", "abfss"


@dataclass(frozen=True)
class Remote:
    """A key in a bucket. Credentials and the endpoint come from the environment."""

    bucket: str  # As a URL.
    key: PurePosixPath
    store: Any = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.bucket}{self.key}"

    def __truediv__(self, name: str) -> "Remote":
        return replace(self, key=self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parents(self) -> list["Remote"]:
        return [replace(self, key=key) for key in self.key.parents]

    def resolve(self) -> "Remote":
        return self

    def objects(self) -> Iterator[tuple["Remote", int, str]]:
        """Each object in this folder at any depth, with its size and a tag of its content."""
        with self._asking() as key:
            for page in self.store.list(key, chunk_size=1000):
                for each in page:
                    tag = each["e_tag"] or str(each["last_modified"])
                    yield self / f"/{each['path']}", each["size"], tag

    def iterdir(self) -> list["Remote"]:
        return [each for each, _, _ in self.objects() if each.key.parent == self.key]

    def head(self) -> dict[str, Any] | None:
        """The object's `size`, `e_tag` and `version`, if there is one."""
        try:
            with self._asking() as key:
                return dict(self.store.head(key)) if key else None
        except FileNotFoundError:
            return None

    def read_bytes(self) -> bytes:
        with self._asking() as key:
            return bytes(self.store.get(key).bytes())

    def unlink(self) -> None:
        with self._asking() as key:
            self.store.delete(key)

    def download(self, path: Path) -> None:
        with self._asking() as key, path.open("wb") as file:
            file.writelines(self.store.get(key))

    def put(self, content: bytes | Path, mode: Any = "overwrite") -> Any:
        """Write the object whole. `mode` may be "create", or the `head` that it must still have.

        Raises:
            FileExistsError: Another writer came first.
        """
        with self._asking() as key:
            if isinstance(mode, dict):
                mode = {name: mode[name] for name in ("e_tag", "version") if mode[name]}
            return self.store.put(key, content, mode=mode)

    @contextmanager
    def _asking(self) -> Iterator[str]:
        from obstore import exceptions

        try:
            yield str(self.key)[1:]
        except FileNotFoundError:
            raise FileNotFoundError(f"{self}: no such object") from None
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(f"another job has just written {self}") from None
        except exceptions.BaseError as error:
            cause = str(error).partition("\n\nDebug source")[0]
            is_denied = isinstance(error, exceptions.PermissionDeniedError) or "Forbidden" in cause
            kind = PermissionError if is_denied else OSError
            raise kind(f"cannot use {self}: {cause}") from None


Place = Path | Remote


def locate(given: "str | os.PathLike[str] | Remote") -> Place:
    """A path on this machine, or a URL such as s3://bucket/orders."""
    if isinstance(given, Remote):
        return given
    url = _URL.fullmatch(os.fspath(given))
    if not url or Path(given).exists():
        return Path(given)
    if (scheme := url["scheme"].lower()) not in _SCHEMES:
        raise ValueError(
            f"a URL cannot start with {scheme}:, but only with {':, '.join(_SCHEMES)}:. "
            "Mount it, or copy the files to this machine"
        )
    if not re.fullmatch(r"[\w.@-]+", url["bucket"]):  # Not shown, since it may hold a secret.
        raise ValueError(f"write a URL as {scheme}://BUCKET/KEY, with keys in the environment")
    with needs_extra("cloud", f"{scheme}://"):
        from obstore import exceptions, store
    bucket = f"{scheme}://{url['bucket']}"
    try:
        return Remote(bucket, PurePosixPath("/", url["key"].lstrip("/")), store.from_url(bucket))
    except exceptions.BaseError as error:
        raise ValueError(f"cannot use {bucket}: {str(error).splitlines()[0]}") from None


def is_same_file(one: Place, other: Place) -> bool:
    """Whether writing one would change the other."""
    if isinstance(one, Path) and isinstance(other, Path) and one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()
