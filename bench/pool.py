"""Runs jobs in processes of their own: all prepare at once, and then each has the machine to itself in turn.

A job reports its findings as it goes, so one that crashes or hangs costs only what it had yet to find.
"""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

# How many jobs may hold their large temporary tensors at once, and how long one waits for a job that may have died.
SCARCE_MEMORY_USERS = 4
SCARCE_MEMORY_PATIENCE_SECONDS = 20

READY, DONE = "ready", "done"


class Link:
    """A job's side of the connection."""

    def __init__(self, connection: Connection, scarce_memory: Any) -> None:
        self._connection, self._scarce_memory = connection, scarce_memory
        self._has_turn = False

    def report(self, **findings: Any) -> None:
        self._connection.send(findings)

    @contextlib.contextmanager
    def much_memory(self) -> Iterator[None]:
        self._scarce_memory.acquire(timeout=SCARCE_MEMORY_PATIENCE_SECONDS)
        try:
            yield
        finally:
            self._scarce_memory.release()

    def wait_for_turn(self) -> None:
        if not self._has_turn:
            self._connection.send(READY)
            self._has_turn = self._connection.recv()


def _work(job: Callable[[Link], None], connection: Connection, scarce_memory: Any) -> None:
    link = Link(connection, scarce_memory)
    try:
        job(link)
    except Exception as error:
        link.report(failure=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
    connection.send(DONE)
    # Leaving would tear down this process's GPU context while another job is being timed.
    with contextlib.suppress(EOFError):
        connection.recv()


class _Worker:
    def __init__(self, context: Any, job: Callable[[Link], None], scarce_memory: Any) -> None:
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(job, theirs, scarce_memory))
        self.process.start()
        theirs.close()
        self.findings: dict[str, Any] = {}
        self.state: str | None = None

    def receive(self) -> None:
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            self.give_up(f"the process ended with status {self.process.exitcode}")
            return
        if isinstance(message, dict):
            self.findings.update(message)
        else:
            self.state = message

    def give_up(self, why: str) -> None:
        self.process.kill()
        self.process.join()
        self.findings["failure"], self.state = why, DONE


def _listen(workers: list[_Worker], seconds: float) -> None:
    """Until each worker is ready or done."""
    deadline = time.monotonic() + seconds
    while busy := {worker.connection: worker for worker in workers if worker.state is None}:
        speaking = wait(list(busy), max(0, deadline - time.monotonic()))
        for connection, worker in busy.items():
            if connection in speaking:
                worker.receive()
            elif not speaking:
                worker.give_up(f"it took more than {seconds:g} s")


def run(
    jobs: Mapping[str, Callable[[Link], None]], at_once: int, prepare_seconds: float, turn_seconds: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives each job's name and findings, in order."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "sympy"])  # only modules that leave CUDA alone when imported
    names = list(jobs)
    for start in range(0, len(names), at_once):
        scarce_memory = context.Semaphore(SCARCE_MEMORY_USERS)
        workers = {name: _Worker(context, jobs[name], scarce_memory) for name in names[start : start + at_once]}
        try:
            _listen(list(workers.values()), prepare_seconds)
            for name, worker in workers.items():
                if worker.state == READY:
                    worker.state = None
                    with contextlib.suppress(ConnectionError):
                        worker.connection.send(True)
                    _listen([worker], turn_seconds)
                yield name, worker.findings
        finally:
            for worker in workers.values():
                worker.connection.close()
                if worker.state != DONE:
                    worker.process.kill()
            for worker in workers.values():
                worker.process.join()
