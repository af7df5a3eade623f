"""Kill servers and the database under clients, then check each event: `python -m benchmarks.soak`.

Three servers share a PostgreSQL and its replica. Clients send forecasts and outcomes to two streams
without a break, while one fault follows another. At the end each event must be in its stream once,
with the forecast that was served, and the map that the client named must give that forecast again.

Before each failover the replica is cut off, so that it lacks commits. Only a batch that was
acknowledged between the cut and the primary's end may be missing, and only a map from that time.

Leases last 0.5 s, and servers are forked from a warm process, so that kills come quickly. The
kills come in rounds, each on a new database: a stream that took longer to load than the time
between faults would acknowledge nothing, and so prove nothing.
"""

import argparse
import functools
import itertools
import json
import logging
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import NamedTuple

import httpx
import numpy as np

from driftcal import FrozenMap, LiveCalibrator
from driftcal.client import Client, Stream
from driftcal.core.state.saveable import restore
from driftcal.core.state.storage import read_state
from tests.postgres import Cluster, free_port, replicated_postgres

STREAMS = ("a", "b")
FAULTS = ("server killed", "database killed", "all servers killed", "server paused", "failover")
LEASE_SECONDS = 0.5
KILLS_A_ROUND = 50
TIMEOUT = 2.0

Period = tuple[float, float]


class Sent(NamedTuple):
    id: str
    p: float
    q: float
    map_id: int
    y: int
    time: float = 0.0


class Report(NamedTuple):
    kills: Counter[str]
    events: int
    unsent: int  # At the last fault. The rest were acknowledged amid the faults.
    after_news: int  # Faults since whose predecessor some event had been acknowledged.
    in_doubt: int  # Forecasts of which a lost primary may have acknowledged some event.
    forgone: int  # Those of them that are missing.
    wrong: Counter[str]


def context_of(event: str) -> dict[str, str]:
    return {"digit": event[-1]}


def fork_servers(database: str) -> None:
    """Start a server for each port that is read, and print its process id."""
    from driftcal.serve import app, calibrators, stream, writer
    from driftcal.serve.store.postgres import PostgresStore

    PostgresStore.lease_seconds = LEASE_SECONDS
    stream._MIN_LOG_BYTES = 2**16  # So that kills fall on snapshots too.
    writer._LARGE_STREAM = 5000  # And on the turns that large streams take apart.
    logging.disable(logging.CRITICAL)
    calibrators.warm_up("binary")
    for line in sys.stdin:
        port, dead = map(int, line.split())
        if dead:
            os.waitpid(dead, 0)
        if not (pid := os.fork()):
            try:
                app.run(database, "127.0.0.1", port, None)
            finally:
                os._exit(0)
        print(pid, flush=True)


class Fleet:
    def __init__(self, forker: subprocess.Popen[str]) -> None:
        self._forker, self.pids = forker, {free_port(): 0 for _ in range(3)}
        self.urls = [f"http://127.0.0.1:{port}" for port in self.pids]
        self.http = httpx.Client(timeout=30, trust_env=False)

    def restart(self, ports: list[int]) -> None:
        self.kill(ports)
        for port in ports:
            print(port, self.pids[port], file=self._forker.stdin, flush=True)
            self.pids[port] = int(self._forker.stdout.readline())
        for port in ports:
            self.get("/healthz", f"http://127.0.0.1:{port}")

    def kill(self, ports: list[int]) -> None:
        for pid in filter(None, (self.pids[port] for port in ports)):
            os.kill(pid, signal.SIGKILL)

    def get(self, path: str, url: str | None = None) -> httpx.Response:
        """A success, or a 404."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                reply = self.http.get((url or self.urls[0]) + path)
                return reply if reply.status_code == 404 else reply.raise_for_status()
            time.sleep(0.05)
        raise TimeoutError(f"{path} has had no answer for a minute")


@contextmanager
def running_fleet(database: str) -> Iterator[Fleet]:
    command = [sys.executable, "-m", "benchmarks.soak", "--fork-servers", database]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as forker:
        fleet = Fleet(forker)
        try:
            fleet.restart(list(fleet.pids))
            yield fleet
        finally:
            fleet.kill(list(fleet.pids))
            fleet.http.close()


def send(client: Client, name: str, seed: int, is_done: threading.Event) -> list[Sent]:
    """About 100 forecasts a second, that are twice too high, and their outcomes."""
    draw, stream, sent = random.Random(seed), client.stream(name), []
    with client:
        while not is_done.wait(0.01):
            event, p = f"{seed}-{len(sent)}", draw.random()
            q, map_id = stream.issue(event, p, context=context_of(event), with_map=True)
            sent.append(Sent(event, p, q, map_id, int(draw.random() < p / 2), time.time()))
            stream.resolve(event, sent[-1].y)
    return sent


def record_acknowledgements(stream: Stream, log: list[tuple[Period, bytes]]) -> None:
    """Note each batch that is acknowledged, with the start and the end of its request."""
    transport = stream._worker._transport
    post_batch = transport.post_batch

    def recorded(route: str, body: bytes) -> object:
        start, reply = time.time(), post_batch(route, body)
        log.append(((start, time.time()), body))
        return reply

    transport.post_batch = recorded


def overlaps(period: Period, others: Sequence[Period]) -> bool:
    return any(period[0] <= end and start <= period[1] for start, end in others)


def audit(
    live: LiveCalibrator,
    sent: list[Sent],
    map_of: Callable[[int], FrozenMap | None],
    now: float,
    in_doubt: Container[str] = (),
    unreplicated: Sequence[Period] = (),
) -> Counter[str]:
    """How many events a stream has wrong, by the way in which they are."""
    before, wrong = live.status(), Counter[str]()
    sure = [each for each in sent if each.id not in in_doubt]
    ids, p, q, _, y, _ = map(list, zip(*sure, strict=True))
    wrong["not as served"] = int(np.sum(live.issue(ids, p, time=now) != q))
    wrong["lost"] = live.status().issued - before.issued
    wrong["lost"] += len(sure) - live.resolve(ids, y, time=now).duplicate
    live.issue([each.id for each in sent], [each.p for each in sent], time=now)
    live.resolve([each.id for each in sent], [each.y for each in sent], time=now)
    # Now that nothing is missing, any excess was counted twice.
    after = live.status()
    wrong["repeated"] = after.issued + after.resolved - 2 * len(sent)
    wrong["repeated"] += before.reissued + before.duplicates
    first_use: dict[int, float] = {}
    for each in sorted(sent, key=lambda each: each.time):
        seen = first_use.setdefault(each.map_id, each.time)
        if frozen := map_of(each.map_id):
            again = frozen.calibrate(each.p, context=context_of(each.id))
            wrong["not reproduced"] += again != each.q
        else:
            wrong["map lost"] += not overlaps((seen - TIMEOUT, seen), unreplicated)
    return +wrong


def soak(database: Cluster, kills: int, seed: int = 0) -> Report:
    draw, done, is_done = random.Random(seed), Counter[str](), threading.Event()
    with running_fleet(database.new_database()) as fleet, ThreadPoolExecutor(4) as pool:
        for name, url in zip(STREAMS, fleet.urls, strict=False):
            fleet.http.put(f"{url}/v1/streams/{name}", json={"window": "1d"}).raise_for_status()
        senders, streams, acknowledgements, unreplicated = [], [], [], []
        for number, name in enumerate(2 * STREAMS):
            client = Client(draw.sample(fleet.urls, 3), timeout=TIMEOUT, refresh=0.5)
            streams.append(client.stream(name))
            record_acknowledgements(streams[-1], acknowledgements)
            senders.append((name, pool.submit(send, client, name, number, is_done)))
        try:
            acknowledged = after_news = 0
            for fault in itertools.cycle((*FAULTS, *FAULTS[:2], FAULTS[0])):
                if done.total() - done["server paused"] >= kills:
                    break
                time.sleep(draw.uniform(0, 1.5 * LEASE_SECONDS))
                port, before = draw.choice(list(fleet.pids)), acknowledged
                acknowledged = len(acknowledgements)
                after_news += acknowledged > before
                if fault == "database killed":
                    database.crash()
                    database.start()
                elif fault == "failover":
                    for url in fleet.urls:  # So that there are commits to lose.
                        fleet.get("/healthz", url)
                    cut = time.time()
                    database.stop_replication()
                    time.sleep(draw.uniform(0, 3 * LEASE_SECONDS))
                    unreplicated.append((cut, database.fail_over()))
                elif fault == "server paused":
                    os.kill(fleet.pids[port], signal.SIGSTOP)
                    time.sleep(1.5 * LEASE_SECONDS)
                    os.kill(fleet.pids[port], signal.SIGCONT)
                else:
                    fleet.restart([port] if fault == "server killed" else list(fleet.pids))
                done[fault] += 1
        finally:
            unsent = sum(stream.status().buffered for stream in streams)
            is_done.set()
        wrong, events, forgone = Counter[str](), 0, 0
        everything = [(name, each) for name, sender in senders for each in sender.result()]
        doubtful = (body for period, body in acknowledgements if overlaps(period, unreplicated))
        in_doubt = {event["id"] for body in doubtful for event in json.loads(body)["events"]}
        for name in STREAMS:
            sent, path = [each for own, each in everything if own == name], f"/v1/streams/{name}"

            @functools.cache
            def map_of(map_id: int, path: str = path) -> FrozenMap | None:
                reply = fleet.get(f"{path}/maps/{map_id}")
                return FrozenMap.from_json(reply.content) if reply.is_success else None

            live = restore(read_state(BytesIO(fleet.get(f"{path}/state").content)))
            forgone += len(sent) - live.status().issued
            wrong += audit(live, sent, map_of, time.time(), in_doubt, unreplicated)
            events += 2 * len(sent)
    return Report(done, events, unsent, after_news, len(in_doubt), forgone, wrong)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fork-servers", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.fork_servers:
        fork_servers(options.fork_servers)
        return 0
    logging.basicConfig(level=logging.ERROR)
    rounds = []
    for done in range(0, options.kills, KILLS_A_ROUND):
        with replicated_postgres() as database:
            kills = min(KILLS_A_ROUND, options.kills - done)
            rounds.append(soak(database, kills, options.seed + done))
        print(f"{done + kills:,} kills; wrong: {dict(rounds[-1].wrong) or 'none'}", flush=True)
    report = Report(*(functools.reduce(operator.add, each) for each in zip(*rounds, strict=True)))
    print(", ".join(f"{fault}: {count:,}" for fault, count in report.kills.items()))
    print(f"{report.after_news:,} of these came after a fresh acknowledgement")
    print(f"{report.events:,} events, all but {report.unsent:,} acknowledged amid the faults")
    print(f"{report.in_doubt:,} forecasts were in doubt at a failover; {report.forgone:,} are gone")
    print(f"wrong: {dict(report.wrong) or 'none'}")
    return int(bool(report.wrong))


if __name__ == "__main__":
    sys.exit(main())
