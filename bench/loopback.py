"""Real services on the loopback interface, for the benchmark and the tests: a server, SeaweedFS and a slow network."""

import asyncio
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

HOST = "127.0.0.1"


def _wait_until(ready: Callable[[], Any], process: subprocess.Popen[bytes], log: Path, seconds: float = 120) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := ready()):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            process.wait()
            raise RuntimeError(f"the service did not start:\n{log.read_text()[-3000:]}")
        time.sleep(0.03)
    return result


class _Service:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Server(_Service):
    """An `encdb serve` process. A token that is "" is left for the server to generate."""

    def __init__(self, location: str | Path, log: Path, *flags: str, env: dict[str, str] | None = None) -> None:
        self.location, self.log, self._flags = str(location), log, flags
        self._env = {"ENCDB_TOKEN": secrets.token_hex(16), "ENCDB_READ_TOKEN": secrets.token_hex(16), **(env or {})}
        self.token, self.read_token = self._env["ENCDB_TOKEN"], self._env["ENCDB_READ_TOKEN"]
        self.port = 0
        self.start()

    def start(self) -> None:
        """Start, on the same port as the last time."""
        command = [
            sys.executable,
            "-m",
            "encdb",
            "serve",
            self.location,
            "--port",
            str(self.port),
            *self._flags,
        ]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, env=os.environ | self._env, stdout=log, stderr=log)
        match = _wait_until(
            lambda: re.search(r"Serving .* at (\S+:(\d+))\n", self.log.read_text()), self.process, self.log
        )
        self.url, self.port = match[1], int(match[2])

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class SeaweedFS(_Service):
    """An S3 service with one bucket. `options` reach it with write access, and `reader` with read access only."""

    BUCKET = "encdb"

    def __init__(self, weed: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        services = [f"{name}.port{kind}" for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        with ExitStack() as held:
            ports = {each: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for each in services}
        self.endpoint = f"http://{HOST}:{ports['s3.port']}"
        identities = []

        def identity(name: str, *actions: str) -> dict[str, str]:
            secret = secrets.token_hex(16)
            identities.append(
                {"name": name, "credentials": [{"accessKey": name, "secretKey": secret}], "actions": actions}
            )
            return {"endpoint": self.endpoint, "access_key_id": name, "secret_access_key": secret}

        self.options = identity("writer", "Admin", "Read", "List", "Write")
        self.reader = identity("reader", "Read", "List")
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        command = [weed, "server", "-s3", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-dir=."]
        command += [
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ]
        command += ["-volume.max=64", "-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s"]
        command += [f"-{service}={port}" for service, port in ports.items()]
        log = folder / "weed.log"
        with log.open("wb") as output:
            self.process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            _wait_until(self._takes_writes, self.process, log)
        except BaseException:
            self.close()
            raise

    def _takes_writes(self) -> bool:
        from obstore.exceptions import BaseError

        time.sleep(0.2)
        with suppress(BaseError, OSError):
            # The first write makes the bucket. The second waits out the 20 s for which a new master holds writes.
            for _ in range(2):
                self.objects("", retry_config={"max_retries": 0}).put("ready", bytes(100_000))
            return True
        return False

    def objects(self, prefix: str, **options: Any) -> Any:
        """Plain access to what lies under a prefix."""
        from obstore.store import S3Store

        return S3Store(
            self.BUCKET, prefix=prefix or None, client_options={"allow_http": True}, **self.options, **options
        )

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Exchange:
    """One request and its reply, timed as the client sees them."""

    start: float
    end: float = float("inf")
    size: int = 0


class Relay(_Service):
    """Passes TCP on to `target`, adds `delay` seconds to each round trip and to each new connection, and counts."""

    def __init__(self, target: str, *, delay: float = 0.0, record: bool = False) -> None:
        self.delay = delay
        self.exchanges: list[Exchange] = []
        self.streams: list[bytearray] = []
        self._record = record
        self._target = urlsplit(target).port
        self._listener = socket.create_server((HOST, 0), backlog=1024)
        self.url = f"http://{HOST}:{self._listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._runner = asyncio.Runner(loop_factory=lambda: self._loop)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        async def accept() -> None:
            server = await asyncio.start_server(self._connection, sock=self._listener, backlog=1024)
            await self._stop.wait()
            server.close()

        with self._runner:
            self._runner.run(accept())

    async def _connection(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        established = time.monotonic() + self.delay
        current = Exchange(0, 0)

        async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal current
            stream = bytearray()
            self.streams += [stream] * self._record
            queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

            async def deliver() -> None:
                while (item := await queue.get())[1]:
                    if (early := item[0] - time.monotonic()) > 0:
                        await asyncio.sleep(early)
                    writer.write(item[1])
                writer.close()

            delivering = asyncio.create_task(deliver())
            with suppress(ConnectionError):
                while data := await reader.read(1 << 20):
                    now = time.monotonic()
                    due = max(now, established) + self.delay / 2
                    if writer is to_client:
                        current.end = due
                    elif current.end != float("inf"):
                        self.exchanges.append(current := Exchange(now))
                    current.size += len(data)
                    if self._record:
                        stream += data
                    queue.put_nowait((due, data))
            queue.put_nowait((0, b""))
            await delivering

        with suppress(OSError, asyncio.CancelledError), ExitStack() as open_ends:
            open_ends.callback(to_client.close)
            from_server, to_server = await asyncio.open_connection(HOST, self._target)
            open_ends.callback(to_server.close)
            await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))

    def take(self) -> tuple[int, int, int]:
        """Round trips (the longest chain of requests that each began after another's reply), requests, and bytes in
        both directions, since the last call."""
        exchanges, self.exchanges = self.exchanges, []
        trips, clock = 0, 0.0
        for exchange in sorted(exchanges, key=lambda each: each.end):
            if exchange.start >= clock:
                trips, clock = trips + 1, exchange.end
        return trips, len(exchanges), sum(exchange.size for exchange in exchanges)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
