"""CUDA's streams and events as vector clocks. Work is done at once, but counts as unfinished until it is waited for."""

import contextlib
import itertools
import threading
import time
import warnings

import torch

_ticks = itertools.count(1)
_default_streams = {}
_streams = []
_opened = set()
debugging = {"waits": "default"}


class _Thread(threading.local):
    """As under CUDA, a new thread starts on the first GPU, whichever its parent was on."""

    def __init__(self):
        self.gpu, self.stream, self.clock = 0, None, {}


here = _Thread()


def open_gpu(index=None):
    _opened.add(index := here.gpu if index is None else index)
    assert len(_opened) == 1, f"{threading.current_thread().name} opens a second GPU"
    return torch.device("cuda", index)


def _learn(clock, other):
    clock.update({stream: tick for stream, tick in list(other.items()) if tick > clock.get(stream, 0)})


def _is_waited_for(clock):
    return all(here.clock.get(stream, 0) >= tick for stream, tick in list(clock.items()))


class Event:
    """Recording it is a piece of work too. One that was never recorded counts as complete."""

    def __init__(self, enable_timing=False):
        self.device, self.clock, self._is_timed = None, {}, enable_timing

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.launch()
        self.device, self.clock, self._moment = stream.device, dict(stream.clock), time.perf_counter()

    def synchronize(self):
        open_gpu()
        _learn(here.clock, self.clock)

    def query(self):
        return _is_waited_for(self.clock)

    def elapsed_time(self, end):
        """In milliseconds."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("both events need enable_timing=True")
        if not (self.clock and end.clock):
            raise ValueError("both events must have been recorded")
        if not (self.query() and end.query()):
            raise RuntimeError("both events must have completed")
        return (end._moment - self._moment) * 1e3


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.clock = open_gpu(device and device.index), {}
        self.freed = []  # of memory that went back to this stream: each other stream that used it, and when
        _streams.append(self)

    def launch(self):
        _learn(self.clock, here.clock | {self: next(_ticks)})
        while self.freed:
            other, tick = self.freed.pop()
            assert self.clock.get(other, 0) >= tick, "memory was freed while another stream may be using it"

    def wait_stream(self, other):
        _learn(self.clock, other.clock)

    wait_event = wait_stream

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def synchronize(self):
        if debugging["waits"] == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        _learn(here.clock, self.clock)

    def query(self):
        return here.clock.get(self, 0) >= self.clock.get(self, 0)


def current_stream(device=None):
    device = open_gpu(device and device.index)
    if device not in _default_streams:
        _default_streams.setdefault(device, Stream(device))
    return here.stream or _default_streams[device]


def synchronize():
    for stream in list(_streams):
        stream.synchronize()


@contextlib.contextmanager
def using(**changes):
    before = {name: getattr(here, name) for name in changes}
    vars(here).update(changes)
    try:
        yield
    finally:
        vars(here).update(before)


class Memory:
    """A storage on a GPU, or a pinned one if it has no `gpu`."""

    def __init__(self, gpu=None):
        self.gpu, self.home = gpu, gpu and current_stream(gpu)
        self.reads, self.writes, self.recorded = {}, {}, set()

    def use(self, stream, writes, what):
        """By the work that `stream` has just launched, or by the host if it is None."""
        clock = stream.clock if stream else here.clock
        earlier = [*self.writes.items(), *(self.reads.items() if writes else ())]
        assert all(clock.get(other, 0) >= tick for other, tick in earlier), f"{what} races with unfinished work"
        if stream:
            (self.writes if writes else self.reads)[stream] = clock[stream]

    def __del__(self):
        """torch gives freed memory to the next allocation on the stream that it came from."""
        for stream, tick in [*self.reads.items(), *self.writes.items()] if self.home else ():
            if stream not in self.recorded and here.clock.get(stream, 0) < tick:
                self.home.freed.append((stream, tick))
