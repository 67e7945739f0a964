"""Decodes on other threads, a few frames ahead of the consumer."""

import sys
import threading
from contextlib import closing
from itertools import accumulate

import numpy as np

from visionbridge.runtime.media.video.decoding import RunDecoder
from visionbridge.runtime.media.video.demuxing import Source
from visionbridge.runtime.media.video.index import Index
from visionbridge.runtime.media.video.runs import Run, look_ahead, share_threads


class Workers:
    """Each worker takes the next run. `take` gives the runs' frames in order, and an error where it arose."""

    def __init__(self, source: Source, index: Index, runs: list[Run], threads: int) -> None:
        self._source, self._index = source, index
        self._runs = zip(accumulate((len(run.wanted) for run in runs), initial=0), runs, strict=False)
        self._ahead, self._taken = look_ahead(threads), 0
        self._ready: dict[int, np.ndarray | Exception] = {}
        self._changed, self._stop = threading.Condition(), threading.Event()
        workers, self._codec_threads = share_threads(runs, threads)
        self._threads = [threading.Thread(target=self._work, name="video", daemon=True) for _ in range(workers)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def take(self) -> np.ndarray:
        with self._changed:
            self._changed.wait_for(lambda: self._taken in self._ready or self._stop.is_set())
            if self._stop.is_set():
                raise ValueError("it has been closed")
            result = self._ready.pop(self._taken)
            self._taken += 1
            self._changed.notify_all()
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        if sys.is_finalizing():  # the workers no longer run, and one may hold the lock
            return
        with self._changed:
            self._stop.set()
            self._ready.clear()
            self._changed.notify_all()
        if threading.current_thread() not in self._threads:  # the garbage collector may run on a worker
            for thread in self._threads:
                if thread.is_alive():
                    thread.join()

    def _work(self) -> None:
        if (job := self._next_run()) is None:
            return
        place = job[0]
        try:
            with closing(RunDecoder(self._source, self._index, self._codec_threads, self._stop)) as decoder:
                while job is not None:
                    place, run = job
                    for pixels in decoder.decode(run):
                        self._put(place, pixels)
                        place += 1
                    job = self._next_run()
        except Exception as error:
            with self._changed:
                if not self._stop.is_set():
                    self._ready[place] = error
                    self._changed.notify_all()

    def _next_run(self) -> tuple[int, Run] | None:
        with self._changed:
            return next(self._runs, None)

    def _put(self, place: int, pixels: np.ndarray) -> None:
        with self._changed:
            self._changed.wait_for(lambda: place < self._taken + self._ahead or self._stop.is_set())
            if self._stop.is_set():
                raise InterruptedError
            self._ready[place] = pixels
            self._changed.notify_all()
