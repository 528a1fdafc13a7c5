"""Carries objects between two processes. Their large arrays stay in shared memory, and are only lent."""

from __future__ import annotations

import copyreg
import io
import itertools
import operator
import pickle
import threading
import traceback
import weakref
from collections import defaultdict, deque
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Callable

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data.errors import BadSample, FlamingoDataError, Skip
from flamingo_data.runtime.memory import Segment, SharedMemory
from flamingo_data.runtime.tensors import NUMERIC_KINDS, as_array, as_tensor

_SMALLEST_LENT_BYTES = 8 * 1024
_PROTOCOL = 5
_NEXT_SEGMENT = pickle.PickleBuffer(bytearray(1))
_AS_USUAL = operator.methodcaller("__reduce_ex__", _PROTOCOL)
_is_in_band = partial(operator.is_not, _NEXT_SEGMENT)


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
        lender, pickler = _Lender(self._memory), pickle.Pickler(file, _PROTOCOL, buffer_callback=_is_in_band)
        pickler.dispatch_table = _Reducers({np.ndarray: lender.reduce, torch.Tensor: _reduce_tensor})
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Unpicklable(str(error)) from error
        with self._sending:
            self._lent.update({(number, segment): loan.arrays for segment, loan in lender.loans.items()})
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self.connection.send_bytes(pickle.dumps((number, list(lender.loans), dropped, file.getvalue())))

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


class _Lender:
    """Pickles the large arrays of one message as places in shared memory."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory, self.loans = memory, defaultdict[Segment, _Loan](_Loan)

    def reduce(self, array: NDArray[Any]) -> Any:
        dtype = array.dtype
        if array.nbytes < _SMALLEST_LENT_BYTES or dtype.kind not in NUMERIC_KINDS:
            return _AS_USUAL(array)
        while not (place := array.flags.carray and self._memory.find(array)):
            private, array = array, self._memory.allocate(array.nbytes).view(dtype).reshape(array.shape)
            array[...] = private
        segment, offset = place
        loan = self.loans[segment]
        loan.arrays.append(array)
        return np.ndarray, (array.shape, dtype, loan, offset)


class _Reducers(dict[type, Callable[[Any], Any]]):
    """A pickler's `dispatch_table`. Unlike `reducer_override`, it runs no Python for objects that it leaves alone."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        if issubclass(kind, type):  # The pickler itself finds a class by its name.
            raise KeyError(kind)
        self[kind] = (
            _reduce_error
            if issubclass(kind, (Skip, FlamingoDataError))
            else copyreg.dispatch_table.get(kind, _AS_USUAL)
        )
        return self[kind]


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    return _AS_USUAL(tensor) if (array := as_array(tensor)) is None else (as_tensor, (array, tensor.dtype))


def _reduce_error(error: Exception) -> Any:
    if isinstance(error, Skip):  # A user's subclass may take other arguments.
        return BadSample if isinstance(error, BadSample) else Skip, (error.reason, error.detail)
    if not (cause := error.__cause__):
        return _AS_USUAL(error)
    lines = [str(cause)] if type(cause) is WorkerTraceback else ["\n", *_format(cause)]
    return _with_traceback, (type(error), error.args, "".join(lines))


def _format(error: BaseException) -> list[str]:
    return traceback.format_exception(type(error), error, error.__traceback__)


def _with_traceback(kind: type[FlamingoDataError], arguments: tuple[Any, ...], text: str) -> FlamingoDataError:
    error = kind(*arguments)
    error.__cause__ = WorkerTraceback(text)
    return error
