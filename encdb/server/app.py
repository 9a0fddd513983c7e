"""The ASGI application: routes, tokens, limits, and errors as statuses."""

import asyncio
import logging
import os
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from encdb.errors import DatabaseNotFoundError, EncdbError, IntegrityError, StorageError
from encdb.machine import cores
from encdb.server.keeper import Keeper
from encdb.server.ranker import Ranker
from encdb.server.tokens import Tokens
from encdb.server.turns import LEASE, Turns
from encdb.storage import Location, connect, wire
from encdb.storage.remote import GRACE

log = logging.getLogger("encdb.server")
access_log = logging.getLogger("encdb.server.access")

# A request whose body stops arriving for this many seconds is refused.
STALL = 30.0
type Handler = Callable[[Request, bytes], Awaitable[Response | NamedTuple | bytes | None]]


class _RefusedError(Exception):
    def __init__(self, status: int, error: str, message: str) -> None:
        self.status = status
        self.failure = wire.Failure(error, message[:1000])


async def _body(request: Request, limit: int) -> bytes:
    too_large = _RefusedError(413, "ValueError", f"a request to this route holds at most {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks = []
    try:
        async with asyncio.timeout(STALL) as patience:
            async for chunk in request.stream():
                if (limit := limit - len(chunk)) < 0:
                    raise too_large
                chunks.append(chunk)
                patience.reschedule(asyncio.get_running_loop().time() + STALL)
    except TimeoutError, ClientDisconnect:
        raise _RefusedError(408, "StorageError", "the request stopped arriving") from None
    return b"".join(chunks)


def _refusal(error: Exception) -> _RefusedError:
    if isinstance(error, _RefusedError):
        return error
    if isinstance(error, DatabaseNotFoundError):
        return _RefusedError(404, "DatabaseNotFoundError", "the server holds no database yet")
    if isinstance(error, StorageError | IntegrityError):
        log.error("%s", error)
        return _RefusedError(500, type(error).__name__, str(error))
    if isinstance(error, EncdbError):
        return _RefusedError(400, type(error).__name__, str(error))
    if isinstance(error, ValueError | TypeError):
        return _RefusedError(400, "TypeError" if isinstance(error, TypeError) else "ValueError", str(error))
    if isinstance(error, OSError):
        log.error("the disk failed: %s", error.strerror)
        return _RefusedError(500, "StorageError", f"the server's disk failed: {error.strerror}")
    # The message of an error that nobody foresaw could quote a trapdoor, so only its kind and place are logged.
    log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return _RefusedError(500, "StorageError", f"the server failed with {type(error).__name__}; see its log")


class _Service:
    def __init__(self, keeper: Keeper, ranker: Ranker, tokens: Tokens, turns: Turns) -> None:
        self._keeper, self._ranker, self._tokens, self._turns = keeper, ranker, tokens, turns
        # Each kind of work has its own threads, so that none can starve another, and memory stays bounded.
        self._reading = ThreadPoolExecutor(32 if keeper.store.remote else 4, "encdb-read")
        self._writing = ThreadPoolExecutor(4, "encdb-write")
        self._ranking = ThreadPoolExecutor(cores(), "encdb-rank")

    def routes(self) -> list[Route]:
        small, large = wire.MAX_SMALL_BYTES, wire.MAX_BODY_BYTES
        return [
            Route("/health", self._health),
            self._route("GET", "root", self._root, 0),
            self._route("GET", "list", self._list, 0),
            self._route("POST", "read", self._read, small),
            self._route("POST", "search", self._search, large),
            self._route("POST", "extract", self._extract, large),
            self._route("POST", "turn", self._turn, small, writes=True),
            self._route("POST", "renew", self._renew, small, writes=True),
            self._route("POST", "stage", self._stage, large, writes=True),
            self._route("POST", "commit", self._commit, large, writes=True),
            self._route("POST", "end", self._end, small, writes=True),
            self._route("POST", "compact", self._compact, 0, writes=True),
        ]

    def _route(self, method: str, name: str, handle: Handler, limit: int, *, writes: bool = False) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                may_read, may_write = self._tokens.rights(request.headers.get("authorization", ""))
                if not may_read:
                    raise _RefusedError(401, "AccessError", "the token is missing or wrong")
                if writes and not may_write:
                    raise _RefusedError(403, "AccessError", "the token may only read")
                reply = await handle(request, await _body(request, limit) if method == "POST" else b"")
                if isinstance(reply, tuple):
                    reply = wire.encode(reply)
                response = reply if isinstance(reply, Response) else Response(reply, media_type=wire.MEDIA_TYPE)
            except Exception as error:
                refusal = _refusal(error)
                response = Response(wire.encode(refusal.failure), refusal.status, media_type=wire.MEDIA_TYPE)
                if refusal.status == 401:
                    response.headers["WWW-Authenticate"] = "Bearer"
            # Nothing that the client chose is logged: a path or a header could hold a token.
            level = logging.INFO if response.status_code < 400 else logging.WARNING
            peer = request.client.host if request.client else "-"
            access_log.log(level, "%s %s %d %d", peer, name, response.status_code, len(response.body))
            return response

        return Route(f"/v1/{name}", endpoint, methods=[method])

    @staticmethod
    async def _on[Result](pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def _health(self, request: Request) -> Response:
        try:
            await self._current()
        except EncdbError:
            return PlainTextResponse("the store is failing\n", 503)
        return PlainTextResponse("ok\n")

    async def _current(self) -> tuple[bytes | None, str]:
        # A local root is read in microseconds, far less than it takes to wake a thread.
        return await self._on(self._reading, self._keeper.root) if self._keeper.store.remote else self._keeper.root()

    async def _root(self, request: Request, body: bytes) -> Response:
        root, tag = await self._current()
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304)
        return Response(root, 204 if root is None else 200, {"ETag": tag, "Cache-Control": "no-store"})

    async def _list(self, request: Request, body: bytes) -> Response:
        listing = await self._on(self._reading, lambda: wire.encode(self._keeper.listing()))
        return Response(listing, headers={"Cache-Control": "no-store"}, media_type=wire.MEDIA_TYPE)

    async def _read(self, request: Request, body: bytes) -> wire.Blocks:
        return await self._on(self._reading, lambda: self._keeper.read(wire.decode(wire.Read, body)))

    async def _search(self, request: Request, body: bytes) -> bytes:
        return await self._on(self._ranking, lambda: self._ranker.search(wire.decode(wire.Search, body)))

    async def _extract(self, request: Request, body: bytes) -> wire.Vectors:
        return await self._on(self._ranking, lambda: self._ranker.extract(wire.decode(wire.Images, body)))

    async def _turn(self, request: Request, body: bytes) -> wire.Turn:
        granted = await self._turns.wait(wire.decode(wire.Writer, body).writer)
        return wire.Turn(granted, (await self._current())[1], float(self._turns.lease))

    async def _renew(self, request: Request, body: bytes) -> None:
        writer = wire.decode(wire.Writer, body).writer
        self._turns.renew(writer)
        self._keeper.heard_from(writer)

    async def _stage(self, request: Request, body: bytes) -> None:
        await self._on(self._writing, lambda: self._keeper.stage(wire.decode(wire.Part, body)))

    async def _commit(self, request: Request, body: bytes) -> wire.Outcome:
        commit = wire.decode(wire.Commit, body)
        try:
            return await self._on(self._writing, lambda: self._keeper.commit(commit))
        finally:
            self._turns.leave(commit.writer)

    async def _end(self, request: Request, body: bytes) -> None:
        writer = wire.decode(wire.Writer, body).writer
        self._turns.leave(writer)
        self._keeper.discard(writer)

    async def _compact(self, request: Request, body: bytes) -> None:
        await self._on(self._writing, self._keeper.compact)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._turns.lease)
            await self._on(self._writing, self._keeper.sweep)

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeper.cancel()
            for pool in (self._reading, self._ranking, self._writing):
                pool.shutdown(cancel_futures=True)
            self._ranker.close()
            self._keeper.store.close()


def create_app(
    location: Location,
    *,
    token: str,
    read_token: str | None = None,
    create: bool = False,
    model: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    grace: float = GRACE,
    lease: float = LEASE,
    **store_options: Any,
) -> Starlette:
    """The application for one database, to run in one process of any ASGI server. It closes the store on shutdown."""
    tokens = Tokens(token, read_token)
    ranker = Ranker(location, model=model, cache_bytes=cache_bytes, **store_options)
    store = connect(location, create=create, **store_options)
    try:
        if store.root() is None and not create:
            raise DatabaseNotFoundError(f"there is no database at {store.location}")
    except BaseException:
        store.close()
        raise
    service = _Service(Keeper(store, grace=grace), ranker, tokens, Turns(lease))
    return Starlette(routes=service.routes(), lifespan=service.lifespan)
