"""Drives the entries of steps.tg: texts wait in a queue, join when there is room, and get their tokens step by step."""

import collections
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..errors import Error
from ..library import TG_INPUT, Context, array_of, describe, view_of
from .settings import Settings

TILE_ROWS = 64


@dataclasses.dataclass(eq=False)
class Text:
    index: int
    prompt: list[int]
    settings: Settings
    outbox: collections.deque[tuple[int, int]]  # of the stream that it belongs to
    made: list[int] = dataclasses.field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        stops = self.settings.eos_token_id
        return len(self.made) == self.settings.max_new_tokens or any(token in stops for token in self.made[-1:])

    def inputs(self) -> list[Any]:
        """Of the entry `add`, for what is left of it."""
        most, least = (max(count - len(self.made), 0) for count in self.settings[1:3])
        return [self.prompt + self.made, *self.settings._replace(max_new_tokens=most, min_new_tokens=least)]


def _rounded(rows: int) -> int:
    """Up to a tile of rows it is a power of two. Beyond, each doubling has at most four sizes."""
    power = 1 << (rows - 1).bit_length()
    grain = max(min(power, TILE_ROWS), power // 8)
    return -(-rows // grain) * grain


class _Results:
    """The outputs of a step. Their addresses never change, so the step is one CUDA graph."""

    def __init__(self, texts: int, device: torch.device) -> None:
        self._texts, self._pitch = texts, texts + texts % 2
        self._tensor = torch.zeros(3, self._pitch, dtype=torch.int64, device=device)
        self._is_cuda = device.type == "cuda"
        self._host = self._tensor.cpu().pin_memory() if self._is_cuda else self._tensor
        self._copier = torch.cuda.Stream(device) if self._is_cuda else None
        self.outputs = array_of([*map(view_of, self._tensor[:2, :texts]), view_of(self._tensor[2, 0])])

    def fetch(self, stream: torch.cuda.Stream | None) -> None:
        """The copy has a stream of its own, so that the next step need not wait for it."""
        if self._copier and stream:
            self._copier.wait_stream(stream)
            with torch.cuda.stream(self._copier):
                self._host.copy_(self._tensor, non_blocking=True)

    def wait(self) -> None:
        if self._copier:
            self._copier.synchronize()

    def read(self) -> tuple[list[int], list[int], int]:
        self.wait()
        tokens, ended, (wanted, *_) = self._host.tolist()
        return tokens, ended, wanted


class Engine:
    """With `runs_ahead`, a step of decoding starts before the last one's tokens are read, so the GPU never waits.

    The rows are then also rounded up, since each number of them takes a CUDA graph of its own.
    """

    def __init__(self, context: Context, device: torch.device, texts: int, step_tokens: int, runs_ahead: bool) -> None:
        self._context, self._device, self._texts, self._step_tokens = context, device, texts, step_tokens
        self._entries = {name: number for number, name in enumerate(context.library.entry_names())}
        self._dtypes = [info.torch_dtype for info in context.library.tensors(TG_INPUT, self._entries["add"])]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._handle = self._stream.cuda_stream if self._stream else 0
        self._rounds_rows = runs_ahead
        self._all_results = [_Results(texts, device) for _ in range(1 + runs_ahead)]
        self._idle = list(self._all_results)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))
            weakref.finalize(self, self._stream.synchronize)  # a step that ran ahead still writes to its results
            for results in self._all_results:
                weakref.finalize(self, results.wait)
        self._in_flight: collections.deque[_Results] = collections.deque()
        self._waiting: collections.deque[Text] = collections.deque()
        self._running: dict[int, Text] = {}
        self._wanted = 0  # rows, by the last step that was read
        self._is_full = False
        self._is_consistent = True  # false while the host's records may lag behind the device's
        self._lock = threading.Lock()
        self._abandoned: collections.deque[Sequence[Text]] = collections.deque()

    def stream(self, prompts: Sequence[list[int]], settings: Sequence[Settings]) -> Iterator[tuple[int, int]]:
        """Several streams may be open at once, and then share their steps."""
        outbox: collections.deque[tuple[int, int]] = collections.deque()
        pairs = enumerate(zip(prompts, settings, strict=True))
        texts = [Text(index, prompt, own, outbox) for index, (prompt, own) in pairs if own.max_new_tokens]
        try:
            with self._lock:
                self._waiting += texts
            while self._fill(outbox):
                yield outbox.popleft()
        finally:
            # The garbage collector may close a stream at any time, so this takes no lock.
            self._abandoned.append(texts)

    def _fill(self, outbox: collections.deque[tuple[int, int]]) -> bool:
        while not outbox:
            with self._lock:
                if outbox:
                    break
                if not self._is_consistent:
                    self._start_over()
                    self._is_consistent = True
                texts = (text for group in (self._running.values(), reversed(self._waiting)) for text in group)
                if not any(text.outbox is outbox for text in texts):
                    return False
                self._is_consistent = False
                self._drop_abandoned()
                self._admit()
                self._step()
                self._is_consistent = True
        return True

    def _start_over(self) -> None:
        """After an interrupt or a fault, the texts that were running queue again with the tokens that they have."""
        with contextlib.suppress(Error):  # the call that met the fault has reported it
            self._context.wait(self._handle)
        for results in self._all_results:
            results.wait()
        self._idle, self._in_flight = list(self._all_results), collections.deque()
        for place in range(self._texts):
            self._call("cancel", [torch.tensor(place)])
        texts = dict.fromkeys([*self._running.values(), *self._waiting])
        self._waiting = collections.deque(text for text in texts if not text.has_ended)
        self._running, self._wanted, self._is_full = {}, 0, False

    def _call(self, name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] = ()) -> None:
        given, taken = (array_of(list(map(view_of, tensors))) for tensors in (inputs, outputs))
        self._context.run(given, taken, self._handle, self._entries[name])
        self._context.wait(self._handle)

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            dropped = set(self._abandoned[0])
            self._waiting = collections.deque(text for text in self._waiting if text not in dropped)
            if not dropped.isdisjoint(self._running.values()):
                self._read_all()
            for place in [place for place, text in self._running.items() if text in dropped]:
                self._call("cancel", [torch.tensor(place)])
                self._leave(place)
            self._abandoned.popleft()

    def _leave(self, place: int) -> None:
        del self._running[place]
        self._is_full = False

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._texts and not self._is_full:
            self._read_all()
            text, place = self._waiting[0], torch.tensor(0)
            values = zip(text.inputs(), self._dtypes, strict=True)
            self._call("add", [torch.tensor(value, dtype=dtype) for value, dtype in values], [place])
            self._is_full = int(place) < 0
            if not self._is_full:
                self._running[int(place)] = text
                self._waiting.popleft()
                self._wanted += len(text.prompt) + len(text.made)

    def _launch(self, rows: int) -> None:
        name = "step_one" if rows == 1 else "step_few" if rows <= self._texts else "step"
        if self._rounds_rows:
            rows = min(_rounded(rows), self._step_tokens if name == "step" else self._texts)
        results = self._idle.pop()
        self._in_flight.append(results)
        length = array_of([describe([0, rows], torch.uint8, self._device)])
        self._context.run(length, results.outputs, self._handle, self._entries[name])
        results.fetch(self._stream)

    def _step(self) -> None:
        if self._running and not self._in_flight:
            self._launch(min(self._wanted, self._step_tokens))
        going_on = sum(len(text.made) + 1 < text.settings.max_new_tokens for text in self._running.values())
        if self._idle and going_on == self._wanted == len(self._running) > 0:
            self._launch(going_on)
        if self._in_flight:
            self._read()

    def _read(self) -> None:
        tokens, ended, self._wanted = self._in_flight[0].read()
        self._idle.append(self._in_flight.popleft())
        if not self._in_flight:
            self._context.wait(self._handle)
        for place, text in list(self._running.items()):
            if tokens[place] >= 0:
                text.made.append(tokens[place])
                text.outbox.append((text.index, tokens[place]))
            if ended[place]:
                self._leave(place)

    def _read_all(self) -> None:
        while self._in_flight:
            self._read()
