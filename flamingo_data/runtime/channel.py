"""Carries objects between two processes. Their large arrays stay in shared memory, and are only lent."""

from __future__ import annotations

import io
import itertools
import pickle
import threading
import traceback
import weakref
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from flamingo_data.errors import BadSample, FlamingoDataError, Skip
from flamingo_data.runtime.memory import Memory, Segment, SharedMemory
from flamingo_data.runtime.tensors import as_array, as_tensor

_SMALLEST_LENT_BYTES = 8 * 1024

_Loan = tuple[int, Segment]  # The arrays of one message in one segment.


class WorkerTraceback(Exception):
    """Shows where in a worker process an error began."""


class Unpicklable(Exception):
    pass


class Channel:
    """An array is copied into shared memory once, however often it is sent on.

    The sender keeps it until the receiver has dropped it, and has said so with its next message.
    """

    def __init__(self, connection: Connection, memory: SharedMemory) -> None:
        self.connection, self._memory = connection, memory
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._lent: dict[_Loan, list[Memory]] = {}
        self._dropped: deque[_Loan] = deque()

    def send(self, value: Any) -> None:
        number, places, file = next(self._numbers), [], io.BytesIO()
        lent: dict[_Loan, list[Memory]] = {}

        def stays_in_message(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            if len(array) < _SMALLEST_LENT_BYTES:
                return True
            while not (place := self._memory.find(array)):
                array, private = self._memory.allocate(len(array)), array
                array[:] = private
            lent.setdefault((number, place[0]), []).append(array)
            places.append((*place, len(array)))
            return False

        try:
            _Pickler(file, 5, buffer_callback=stays_in_message).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Unpicklable(str(error)) from error
        with self._sending:
            self._lent.update(lent)
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self.connection.send_bytes(pickle.dumps((number, places, dropped, file.getvalue())))

    def receive(self) -> Any:
        number, places, dropped, message = pickle.loads(self.connection.recv_bytes())
        for loan in dropped:
            del self._lent[loan]
        views = {segment: self._memory.view(segment) for segment in {place[0] for place in places}}
        for segment, view in views.items():
            weakref.finalize(view, self._dropped.append, (number, segment)).atexit = False
        return pickle.loads(message, buffers=[views[segment][start : start + size] for segment, start, size in places])


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:  # NumPy hands out only contiguous memory.
            return NotImplemented if value.flags.c_contiguous else np.ascontiguousarray(value).__reduce_ex__(5)
        if kind is torch.Tensor and (array := as_array(value)) is not None:
            return as_tensor, (array, value.dtype)
        if isinstance(value, Skip):  # A user's subclass may take other arguments.
            return BadSample if isinstance(value, BadSample) else Skip, (value.reason, value.detail)
        if isinstance(value, FlamingoDataError) and (cause := value.__cause__):
            lines = [str(cause)] if type(cause) is WorkerTraceback else ["\n", *_format(cause)]
            return _with_traceback, (kind, value.args, "".join(lines))
        return NotImplemented


def _format(error: BaseException) -> list[str]:
    return traceback.format_exception(type(error), error, error.__traceback__)


def _with_traceback(kind: type[FlamingoDataError], arguments: tuple[Any, ...], text: str) -> FlamingoDataError:
    error = kind(*arguments)
    error.__cause__ = WorkerTraceback(text)
    return error
