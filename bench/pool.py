"""Runs jobs in a few long-lived processes: all prepare at once, and then each has the machine to itself in turn.

A job is a generator that yields once, between the two. It reports its findings as it goes, so one that crashes or
hangs costs only what it had yet to find. The other jobs that its process held are prepared again.
"""

import contextlib
import gc
import multiprocessing
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

# How many jobs may hold their large temporary tensors at once, and how long one waits for a job that may have died.
SCARCE_MEMORY_USERS = 4
SCARCE_MEMORY_PATIENCE_SECONDS = 30

READY, DONE = "ready", "done"


class Link:
    """A job's side of the connection."""

    def __init__(self, connection: Connection, scarce_memory: Any) -> None:
        self._connection, self._scarce_memory = connection, scarce_memory

    def report(self, **findings: Any) -> None:
        self._connection.send(findings)

    @contextlib.contextmanager
    def much_memory(self) -> Iterator[None]:
        self._scarce_memory.acquire(timeout=SCARCE_MEMORY_PATIENCE_SECONDS)
        try:
            yield
        finally:
            self._scarce_memory.release()


Job = Callable[[Link], Iterator[None]]


@dataclass
class Settings:
    processes: int
    prepare_seconds: float  # for one job
    turn_seconds: float
    is_usable: Callable[[], bool]  # whether a process can go on after a job has failed in it


def _serve(connection: Connection, scarce_memory: Any, is_usable: Callable[[], bool]) -> None:
    link, held = Link(connection, scarce_memory), {}
    while True:
        name, job = connection.recv()
        try:
            if job:
                held[name] = job(link)
            state = next(held[name], DONE) or READY
        except Exception as error:
            link.report(failure=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
            if not is_usable():
                os._exit(1)
            state = DONE
        if job:
            gc.freeze()  # every capture of a CUDA graph collects garbage, and would walk all that is held
        connection.send(state)


class _Worker:
    def __init__(self, context: Any, *arguments: Any) -> None:
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *arguments))
        self.process.start()
        theirs.close()
        self.name: str | None = None  # of the job that it is running
        self.seconds = self.deadline = 0.0

    def start(self, name: str, job: Job | None, seconds: float) -> None:
        """Without a job, resumes the one of that name."""
        self.name, self.seconds, self.deadline = name, seconds, time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):
            self.connection.send((name, job))


class _Pool:
    def __init__(self, jobs: Mapping[str, Job], settings: Settings) -> None:
        self.jobs, self.settings = jobs, settings
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["torch", "sympy"])  # only modules that leave CUDA alone when imported
        self.scarce_memory = self.context.Semaphore(SCARCE_MEMORY_USERS)
        self.workers: list[_Worker] = []
        self.pending = deque(jobs)
        self.holders: dict[str, _Worker] = {}  # of the jobs that wait for their turn
        self.findings: dict[str, dict[str, Any]] = {}

    def prepare(self) -> None:
        while self.pending or any(worker.name for worker in self.workers):
            idle = [worker for worker in self.workers if not worker.name]
            if self.pending and idle:
                name = self.pending.popleft()
                self.findings[name] = {}
                idle[0].start(name, self.jobs[name], self.settings.prepare_seconds)
            elif self.pending and len(self.workers) < self.settings.processes:
                self.workers.append(_Worker(self.context, self.scarce_memory, self.settings.is_usable))
            else:
                self._listen()

    def give_turn(self, name: str) -> None:
        if worker := self.holders.pop(name, None):
            worker.start(name, None, self.settings.turn_seconds)
            while worker.name:
                self._listen()

    def _listen(self) -> None:
        busy = {worker.connection: worker for worker in self.workers if worker.name}
        speaking = wait(list(busy), max(0, min(worker.deadline for worker in busy.values()) - time.monotonic()))
        for connection, worker in busy.items():
            if connection in speaking:
                self._receive(worker)
            elif worker.deadline <= time.monotonic():
                self._retire(worker, f"it took more than {worker.seconds:g} s")

    def _receive(self, worker: _Worker) -> None:
        assert worker.name
        try:
            message = worker.connection.recv()
        except (EOFError, ConnectionError):
            worker.process.join()
            self._retire(worker, f"the process ended with status {worker.process.exitcode}")
            return
        if isinstance(message, dict):
            self.findings[worker.name].update(message)
            return
        if message == READY:
            self.holders[worker.name] = worker
        worker.name = None

    def _retire(self, worker: _Worker, why: str) -> None:
        assert worker.name
        self.findings[worker.name].setdefault("failure", why)
        worker.name = None
        worker.process.kill()
        worker.process.join()
        self.workers.remove(worker)
        self.pending += [name for name, holder in self.holders.items() if holder is worker]
        self.holders = {name: holder for name, holder in self.holders.items() if holder is not worker}


def run(jobs: Mapping[str, Job], settings: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives each job's name and findings. They come in order, but for those that had to be prepared again."""
    pool, waiting = _Pool(jobs, settings), list(jobs)
    try:
        while waiting:
            pool.prepare()
            for name in [*waiting]:
                if name not in pool.pending:
                    pool.give_turn(name)
                    waiting.remove(name)
                    yield name, pool.findings[name]
    finally:
        for worker in pool.workers:
            worker.process.kill()
        for worker in pool.workers:
            worker.process.join()
