"""The objects under one prefix of a bucket: credentials, conditional requests, and obstore's errors as ours."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from encdb.errors import AccessError, DatabaseClosedError, StorageError
from encdb.storage.remote import check_channel, check_patience, printable

# A search reads about a hundred blocks at once, and should wait for one round trip. Threads start when first needed.
# obstore's async calls would need none, but its own threads then enter Python, and can abort the process at exit.
_THREADS = ThreadPoolExecutor(256, "encdb-s3")
PROBE = "probe"
_CREDENTIALS = (
    "access_key_id",
    "skip_signature",
    "credential_provider",
    "web_identity_token_file",
    "container_credentials_relative_uri",
    "container_credentials_full_uri",
)
_DENIED = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)


def _start[Result](work: Callable[..., Result], *arguments: Any) -> Future[Result]:
    try:
        return _THREADS.submit(work, *arguments)
    except RuntimeError:  # pools take no work once the main thread has ended, as in an exit handler
        done: Future[Result] = Future()
        done.set_result(work(*arguments))
        return done


def _setting(config: dict[str, Any], *names: str) -> Any:
    """As obstore finds it: an option, with or without `aws_`, or else an `AWS_` variable."""
    options = (config.get(prefix + name) for name in names for prefix in ("", "aws_"))
    variables = (os.environ.get(f"AWS_{name.upper()}") for name in names)
    return next(filter(None, (*options, *variables)), None)


class Bucket:
    """`config` is obstore's S3 configuration, such as `endpoint`, `region`, `access_key_id` and `secret_access_key`."""

    # obstore's threads start with its first request, and a forked child does not have them.
    _started_in: int | None = None

    def __init__(
        self,
        url: str,
        *,
        instance_role: bool | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        allow_http: bool | None = None,
        timeout: float = 60.0,
        retries: int = 5,
        **config: Any,
    ) -> None:
        name, _, prefix = url.partition("://")[2].partition("/")
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError("an S3 location looks like s3://BUCKET/PREFIX, with no credentials in it")
        check_patience(timeout, retries)
        self.location = f"s3://{name}/{prefix}".rstrip("/")
        self.retries = retries
        if instance_role is None:
            instance_role = os.environ.get("ENCDB_INSTANCE_ROLE") == "1"
        if not instance_role and not _setting(config, *_CREDENTIALS):
            raise AccessError(
                f"{self.location} needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for the role "
                "of an EC2 instance pass instance_role=True or set ENCDB_INSTANCE_ROLE=1"
            )
        endpoint = urlsplit(_setting(config, "endpoint_url_s3", "endpoint", "endpoint_url") or "https://s3")
        check_channel(endpoint, allow_http)
        client: Any = {
            "allow_http": endpoint.scheme == "http",
            "read_timeout": timedelta(seconds=timeout),
            "timeout": timedelta(seconds=10 * timeout),
        }
        if ca_file := ca_file or os.environ.get("ENCDB_CA_FILE"):
            client["root_certificate"] = Path(ca_file).read_bytes()
        config |= {"prefix": prefix.strip("/") or None, "client_options": client}
        try:
            self._store = S3Store(name, retry_config={"max_retries": retries}, **config)
            self._store_once = S3Store(name, retry_config={"max_retries": 0}, **config)
        except exceptions.BaseError as error:
            raise ValueError(f"cannot use {self.location}: {str(error).splitlines()[0]}") from None
        self._closed = False

    def _check_usable(self) -> None:
        if self._closed:
            raise DatabaseClosedError(f"{self.location} is closed")
        if Bucket._started_in is None:
            Bucket._started_in = os.getpid()
        if Bucket._started_in != os.getpid():
            raise StorageError("S3 cannot be used in a process forked after its parent used it; start it with 'spawn'")

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        self._check_usable()
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            # The XML of a reply can quote the signed request, session token included.
            cause = str(error).partition("\n")[0].partition("<")[0]
            if isinstance(error, _DENIED) or "403 Forbidden" in cause:
                raise AccessError(f"the credentials are wrong, or do not allow this on {self.location}") from None
            if "NoSuchBucket" in str(error):
                cause = "the bucket does not exist"
            raise StorageError(f"cannot use {self.location}: {printable(cause)}") from None

    def get(self, path: str, *, unless: str | None = None) -> tuple[bytes | None, str | None]:
        """An object and its ETag. The object is None if its ETag is still `unless`, and both are if it is absent."""
        with self._requesting():
            try:
                result = self._store.get(path, options={"if_none_match": unless} if unless else None)
                tag = result.meta["e_tag"]
                return bytes(result.bytes()), tag
            except exceptions.NotModifiedError:
                return None, unless
            except FileNotFoundError:
                return None, None

    def get_range(self, path: str, start: int, end: int) -> memoryview | None:
        if start == end:
            return memoryview(b"")
        with self._requesting():
            try:
                return memoryview(self._store.get_range(path, start=start, end=end))
            except FileNotFoundError:
                return None

    def put(self, path: str, data: bytes) -> None:
        with self._requesting():
            self._store.put(path, data, use_multipart=len(data) > 64 << 20)

    def swap(self, path: str, data: bytes, tag: str | None, *, retry: bool = False) -> str | None:
        """Write if the ETag is still `tag`, or for None if there is no such object. The new ETag, or None if refused.

        With `retry`, a refusal can come of this very write having gone through with its reply lost.
        """
        store = self._store if retry else self._store_once
        with self._requesting():
            try:
                return store.put(path, data, mode={"e_tag": tag} if tag else "create")["e_tag"]
            except exceptions.PreconditionError, exceptions.AlreadyExistsError:
                return None

    def check_conditional_writes(self) -> None:
        """Try two writes that must be refused. The first may only create the probe."""
        write = partial(self.swap, PROBE, b"probe", retry=True)
        if (write(None) and write(None)) or write(f'"{"0" * 32}"'):
            raise StorageError(
                f"{self.location} ignores conditional writes (If-Match, If-None-Match), so writers would overwrite "
                "each other's commits; use an S3 service that honours them"
            )

    def top_level(self) -> set[str]:
        with self._requesting():
            found = self._store.list_with_delimiter()
        return {*found["common_prefixes"], *(each["path"] for each in found["objects"])}

    def paths(self, folder: str) -> list[str]:
        with self._requesting():
            return [each["path"] for page in self._store.list(folder, chunk_size=1000) for each in page]

    def delete(self, paths: Iterable[str]) -> None:
        if doomed := list(paths):
            with self._requesting():
                self._store.delete(doomed)

    def map[Item, Result](self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Make requests side by side."""
        self._check_usable()
        if len(items) < 2:
            return list(map(work, items))
        started = [_start(work, item) for item in items]
        try:
            return [each.result() for each in started]
        finally:
            for each in started:
                each.cancel()

    def start_put(self, path: str, data: bytes) -> Future[None]:
        self._check_usable()
        return _start(self.put, path, data)

    def close(self) -> None:
        self._closed = True
