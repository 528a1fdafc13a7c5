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
from numpy.typing import NDArray

from flamingo_data.errors import BadSample, FlamingoDataError, Skip
from flamingo_data.runtime.memory import Segment, SharedMemory
from flamingo_data.runtime.tensors import NUMERIC_KINDS, as_array, as_tensor

_SMALLEST_LENT_BYTES = 8 * 1024
_NEXT_SEGMENT = pickle.PickleBuffer(bytearray(1))


class WorkerTraceback(Exception):
    """Shows where in a worker process an error began."""


class Unpicklable(Exception):
    """A value could not be sent to another process."""


class Channel:
    """One end of a connection that sends pickled objects, and large arrays through shared memory.

    An array is copied into shared memory once, however often it is sent on. The sender keeps it alive until the
    receiver has dropped it and has reported that with its next message.
    """

    def __init__(self, connection: Connection, memory: SharedMemory) -> None:
        self.connection, self._memory = connection, memory
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._lent: dict[tuple[int, Segment], list[NDArray[Any]]] = {}
        self._dropped: deque[tuple[int, Segment]] = deque()

    def send(self, value: Any) -> None:
        number, file = next(self._numbers), io.BytesIO()
        pickler = _Pickler(file, self._memory)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Unpicklable(str(error)) from error
        with self._sending:
            self._lent.update({(number, segment): loan.arrays for segment, loan in pickler.loans.items()})
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self.connection.send_bytes(pickle.dumps((number, list(pickler.loans), dropped, file.getvalue())))

    def receive(self) -> Any:
        number, segments, dropped, message = pickle.loads(self.connection.recv_bytes())
        for loan in dropped:
            del self._lent[loan]
        views = [self._memory.view(segment) for segment in segments]
        for segment, view in zip(segments, views):
            weakref.finalize(view, self._dropped.append, (number, segment)).atexit = False
        return pickle.loads(message, buffers=views)


class _Loan:
    """The arrays of one message in one segment. It is unpickled as the receiver's view of that segment."""

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (_NEXT_SEGMENT,)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, memory: SharedMemory) -> None:
        super().__init__(file, 5, buffer_callback=lambda buffer: buffer is not _NEXT_SEGMENT)
        self._memory, self.loans = memory, dict[Segment, _Loan]()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.nbytes >= _SMALLEST_LENT_BYTES and value.dtype.kind in NUMERIC_KINDS:
            while not (place := value.flags.carray and self._memory.find(value)):
                private, value = value, self._memory.allocate(value.nbytes).view(value.dtype).reshape(value.shape)
                value[...] = private
            segment, offset = place
            loan = self.loans.get(segment) or self.loans.setdefault(segment, _Loan())
            loan.arrays.append(value)
            return np.ndarray, (value.shape, value.dtype, loan, offset)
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
