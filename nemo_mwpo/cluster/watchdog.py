"""Names a rank that is silent or stuck, and ends the job.

Each rank has a thread that beats in the store, and counts there whether its rank has made progress. When a rank has
made none for half of the timeout, rank 0's thread asks all for their stacks and prints a warning, well before NCCL
aborts the processes. It ends the job when no rank has made progress for twice the timeout, unless they wait for
another job.
"""

import faulthandler
import json
import math
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from nemo_mwpo.cluster.activity import Activity, Report
from nemo_mwpo.cluster.rendezvous import key_prefix, ranges
from nemo_mwpo.console import complain, warn

# In units of the timeout
_NAME_AFTER, _END_AFTER = 0.5, 2
_BEATS_TO_ANSWER = 3
_SHOWN_STACKS = 3
_ALARMING = (None, "timed collective")
_RESUME = "Run the same command again to resume."


class Watchdog:
    """The thread that watches one rank, from `start` until `stop`."""

    def __init__(self, rank: int, size: int, timeout: float, ends_stuck: bool) -> None:
        """Unless it ``ends_stuck``, it only names a stuck rank."""
        self.rank, self.size, self.timeout = rank, size, timeout
        self._beat_seconds = min(2.0, timeout / 10)
        self._activity = Activity(size)
        self._ends_stuck = ends_stuck and self._activity.sees_storage
        self._stopped = threading.Event()
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._clock = 0.0  # It stands while the job is suspended.
        self._changes: dict[str, tuple[int, float]] = {}  # Each counter's last value, and when that was first seen.
        self._own_progress = 0
        self._answered = 0
        self._warned_at = -math.inf  # on that clock
        self._handled: dict[str, int] = {}  # For each alarm, the counter's value when it last went off.

    def start(self) -> None:
        # It has its own connection, which no wait of the main thread can hold up.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        client = dist.TCPStore(*address, timeout=timedelta(seconds=self.timeout), wait_for_workers=False)
        store = dist.PrefixStore(f"{key_prefix()}/watchdog", client)
        self._store = dist.PrefixStore(str(store.add(f"starts/{self.rank}", 1)), store)
        self._thread.start()

    def stop(self, wait: bool) -> None:
        self._stopped.set()
        if wait:
            self._thread.join()

    def end_if_explained(self, has_timed_out: bool) -> None:
        """Ends this rank after a failed collective, if that ``has_timed_out`` or the job ends for a known cause."""
        with suppress(dist.DistError):
            if has_timed_out:
                finding = self._store.get("finding").decode() if self._store.check(["finding"]) else ""
                self._decide(f"A collective has waited for {self.timeout:g} seconds (parallel.timeout).", finding)
            else:
                time.sleep(self._beat_seconds)  # A rank that times out closes its sockets before it can say so.
            self._end_if_decided()

    def _run(self) -> None:
        try:
            while not self._stopped.is_set():
                began = time.monotonic()
                # Code that hangs with the GIL stops this thread too. Then a thread in C prints the stacks.
                faulthandler.dump_traceback_later(0.9 * self.timeout, file=2)
                self._beat()
                self._stopped.wait(self._beat_seconds)
                self._clock += min(time.monotonic() - began, 5 * self._beat_seconds)
        except dist.DistError:
            # Leave the main thread a moment to report a better reason.
            if not self._stopped.wait(1 + self._beat_seconds):
                with self._ending:
                    complain(f"The launcher or the first rank has gone. Rank {self.rank} stops. {_RESUME}")
                    os._exit(1)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _beat(self) -> None:
        store = self._store  # Adding 0 reads a counter.
        store.add(f"beats/{self.rank}", 1)
        # A node that loses power closes no socket, so nothing else would notice it.
        watched = (self.rank + 1) % self.size
        if self._unchanged_for("beats", store.add(f"beats/{watched}", 0)) > self.timeout:
            self._decide(f"Rank {watched} has been silent for {self.timeout:g} seconds.")

        has_progressed = self._activity.has_progressed()
        self._own_progress += has_progressed
        progress = store.add("progress", int(has_progressed))
        # It is normal to wait long for another rank's slow work, or for a cache that another process builds.
        if self._is_due("own", self._own_progress, _NAME_AFTER) and self._report().awaited in _ALARMING:
            store.add("alarms", 1)
        self._answer(store.add("asked", 0))
        if self.rank == 0:
            self._judge(progress)
        self._end_if_decided()

    def _unchanged_for(self, name: str, count: int) -> float:
        if name not in self._changes or self._changes[name][0] != count:
            self._changes[name] = count, self._clock
        return self._clock - self._changes[name][1]

    def _is_due(self, name: str, count: int, timeouts: float) -> bool:
        """Returns True once for each value at which ``count`` has stood for that many ``timeouts``."""
        if self._unchanged_for(name, count) < timeouts * self.timeout or self._handled.get(name) == count:
            return False
        self._handled[name] = count
        return True

    def _answer(self, question: int) -> None:
        if question != self._answered:
            self._answered = question
            self._store.set(f"report/{question}/{self.rank}", json.dumps(self._report()))

    def _report(self) -> Report:
        return self._activity.report(self._unchanged_for("own", self._own_progress))

    def _judge(self, progress: int) -> None:
        """Does rank 0's part: it finds out which ranks hold up the job."""
        alarms = self._store.add("alarms", 0)
        has_alarm = alarms != self._handled.get("alarms", 0)
        self._handled["alarms"] = alarms
        # The ranks' alarms go off one after another, and the first is enough.
        is_fresh = self._clock - self._warned_at >= _NAME_AFTER * self.timeout
        if (self._is_due("name", progress, _NAME_AFTER) or has_alarm) and is_fresh:
            reports, limit = self._ask(), _NAME_AFTER * self.timeout
            if not _has_recovered(reports, limit / 2):
                self._warned_at, finding = self._clock, _describe(reports)
                self._store.set("finding", finding)
                warn(f"warning: A rank has made no progress for {limit:g} seconds. {finding}")
        if self._is_due("end", progress, _END_AFTER) and self._ends_stuck:
            reports = self._ask()
            if not _waits_for_another_job(reports) and self._store.add("progress", 0) == progress:
                self._decide(
                    f"No rank has made progress for {_END_AFTER * self.timeout:g} seconds (twice parallel.timeout).",
                    _describe(reports),
                )

    def _ask(self) -> dict[int, Report | None]:
        """Returns each rank's report, or None for one that does not answer in time."""
        self._answer(self._store.add("asked", 1))
        keys = [f"report/{self._answered}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + _BEATS_TO_ANSWER * self._beat_seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(self._beat_seconds / 10)
        answers = (self._store.get(key) if self._store.check([key]) else None for key in keys)
        return {rank: Report(*json.loads(answer)) if answer else None for rank, answer in enumerate(answers)}

    def _decide(self, cause: str, finding: str = "") -> None:
        """Tells all ranks to end. The first cause counts."""
        headline, *stacks = finding.split("\n", 1)
        self._store.compare_set("verdict", "", "\n".join([" ".join(filter(None, [cause, headline, _RESUME])), *stacks]))

    def _end_if_decided(self) -> None:
        if self._store.check(["verdict"]):
            self._end(self._store.get("verdict").decode())

    def _end(self, verdict: str) -> NoReturn:
        """Prints ``verdict`` once for each node, with its stacks only on the first, and exits."""
        with self._ending:
            node = os.environ.get("GROUP_RANK", "0")
            with suppress(dist.DistError):
                if self._store.add(f"told/{node}", 1) == 1:
                    complain(verdict if node == "0" else verdict.partition("\n")[0])
            time.sleep(2 * self._beat_seconds)  # so that all have heard of it before the store goes
            os._exit(1)


def _has_recovered(reports: dict[int, Report | None], seconds: float) -> bool:
    """Returns whether an alarm is out of date: some ranks have progressed within ``seconds``, and the rest may wait."""
    answers = list(filter(None, reports.values()))
    idle = [found for found in answers if found.idle_seconds >= seconds]
    return len(idle) < len(answers) == len(reports) and all(found.awaited not in _ALARMING for found in idle)


def _waits_for_another_job(reports: dict[int, Report | None]) -> bool:
    """Returns whether a rank waits for a lock that no rank of this job can be holding, since they all wait too."""
    awaited = {found.awaited if found else None for found in reports.values()}
    return "lock" in awaited and None not in awaited


def _describe(reports: dict[int, Report | None]) -> str:
    """Returns a line on who holds up the job, with their stacks below it."""
    answers = {rank: found for rank, found in reports.items() if found}
    working = {rank: found for rank, found in answers.items() if not found.awaited}
    longest = max((found.idle_seconds for found in working.values()), default=0)
    stuck = {rank: found for rank, found in working.items() if found.idle_seconds >= longest / 2}
    if mute := [rank for rank in reports if rank not in answers]:
        headline = f"There is no answer from {_named(mute)}."
    elif stuck:
        headline = f"{_named(list(stuck)).capitalize()} {'are' if len(stuck) > 1 else 'is'} stuck or slow."
    elif _waits_for_another_job(reports):
        headline = "The job waits for a cache that another process has locked."
    else:
        headline = "Every rank waits for a collective. The network or a device may have failed."
    by_stack: dict[str, list[int]] = {}
    for rank, found in (stuck if stuck or mute else answers).items():
        by_stack.setdefault(found.stack, []).append(rank)
    rarest = sorted(by_stack.items(), key=lambda item: len(item[1]))[:_SHOWN_STACKS]
    return "\n".join([headline, *(f"The stack of {_named(ranks)}, {stack}" for stack, ranks in rarest)])


def _named(ranks: list[int]) -> str:
    return f"rank{'s' if ranks[1:] else ''} {ranges(ranks)}"
