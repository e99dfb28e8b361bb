"""The checking engine: TFF's own C++ executor, off the network and never for longer than this process."""

import contextlib
import ctypes
import itertools
import mmap
import os
import shutil
import signal
import subprocess
import tempfile
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.errors import TrainingError, UserError
from tff_ad.execution.computations import refuse_python, serialized_pipeline
from tff_ad.execution.engine import Engine
from tff_ad.execution.threads import worker_count

# The stock executor needs about 6 GB for the median of 100 clients of the MRI paper's model.
MAX_CLIENTS = 100


def refuse_large_cohort(clients: int) -> None:
    if clients > MAX_CLIENTS:
        raise UserError(f"--engine=tff takes at most {MAX_CLIENTS} clients a round, not {clients}.")


class StockEngine(Engine):
    """Runs the `process` on TFF's own executor, to check against, with so many `workers` at once."""

    def __init__(self, process: tff.learning.templates.LearningProcess, workers: int | None = None) -> None:
        super().__init__(process)
        self._process = process
        self._resources = contextlib.ExitStack()
        self._context = self._resources.enter_context(stock_context(worker_count(workers)))

    def initialize(self) -> Any:
        with tff.framework.get_context_stack().install(self._context):
            return self._process.initialize()

    def next(self, state: Any, datasets: Sequence[tf.data.Dataset]) -> tuple[Any, Any]:
        refuse_large_cohort(len(datasets))
        datasets = list(itertools.starmap(self._client_data, enumerate(datasets)))
        for dataset in datasets:
            refuse_python(serialized_pipeline(dataset))
        with tff.framework.get_context_stack().install(self._context):
            return tuple(self._process.next(state, datasets))

    def close(self) -> None:
        self._resources.close()


_BINARY = Path(tff.__file__).parent / "data" / "worker_binary"
_PR_SET_PDEATHSIG = 1
_START_SECONDS = 60
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


@contextlib.contextmanager
def stock_context(concurrent_calls: int = -1) -> Iterator[tff.framework.SyncExecutionContext]:
    """An execution context like TFF's default one, served by a private worker."""
    with (
        tempfile.TemporaryDirectory() as folder,
        _worker(folder, concurrent_calls),
        grpc.insecure_channel(f"unix:{folder}/1", _CHANNEL_OPTIONS) as channel,
    ):
        try:
            grpc.channel_ready_future(channel).result(_START_SECONDS)
        except grpc.FutureTimeoutError:
            raise TrainingError("TFF's stock executor did not start.") from None
        # Given the real channel, the stub would start a thread that polls it and fails when it closes.
        stub = tff.framework.RemoteExecutorGrpcStub(
            types.SimpleNamespace(
                unary_unary=channel.unary_unary, subscribe=lambda report, **_: report(grpc.ChannelConnectivity.READY)
            )
        )

        def connect(cardinalities: dict[object, int]) -> tff.framework.RemoteExecutor:
            executor = tff.framework.RemoteExecutor(stub)
            executor.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
            return executor

        yield tff.framework.SyncExecutionContext(
            executor_fn=tff.framework.ResourceManagingExecutorFactory(connect),
            compiler_fn=tff.backends.native.desugar_and_transform_to_native,
            transform_args=tff.tensorflow.transform_args,
            transform_result=tff.tensorflow.transform_result,
        )


@contextlib.contextmanager
def _worker(folder: str, concurrent_calls: int) -> Iterator[None]:
    # The binary always listens on "[::]:" + port, where anyone on the network could run code in it. A copy
    # in memory with that one string changed listens on a socket file in a private folder instead.
    with open(os.memfd_create("tff_worker"), "r+b") as copy, _BINARY.open("rb") as original:
        shutil.copyfileobj(original, copy)
        copy.flush()
        with mmap.mmap(copy.fileno(), 0) as image:
            address = image.find(b"\0[::]:\0")
            if address < 0:
                raise TrainingError("This build of TFF's stock executor cannot be kept off the network.")
            image[address : address + 7] = b"\0unix:\0"
        prctl = ctypes.CDLL(None).prctl
        process = subprocess.Popen(
            ["tff_worker", "--port=1", f"--max_concurrent_computation_calls={concurrent_calls}"],
            executable=f"/proc/self/fd/{copy.fileno()}",
            pass_fds=[copy.fileno()],
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name != "TF_OVERRIDE_GLOBAL_THREADPOOL"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),
        )
    try:
        yield
    finally:
        process.kill()
        process.wait()
