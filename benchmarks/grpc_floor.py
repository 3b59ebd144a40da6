"""The least that a 1 MiB call can cost over grpcio, beside `grpc` and TensorPipe.

The floor is a bare stream with the backend's own options. Each end copies the payload
once, as capturing a tensor must, and does nothing else.
"""

import multiprocessing
import queue
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from rpcbackends._bench.calls import measure
from rpcbackends._wire.buffers import keep_freed_memory_warm
from rpcbackends.transports.grpc import _CHANNEL_OPTIONS, _COMMON_OPTIONS

ROUNDS, SECONDS, SIZE = 15, 0.3, 1 << 20
BACKENDS = ["grpc", "tensorpipe-tcp"]


def serve(pipe) -> None:
    def echo(requests, _context):
        for request in requests:
            yield bytes(memoryview(request))

    keep_freed_memory_warm()
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    handler = grpc.method_handlers_generic_handler("Floor", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=_COMMON_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    pipe.recv()
    server.stop(1).wait()


def median_of_a_round(port: int) -> float:
    options = _COMMON_OPTIONS + _CHANNEL_OPTIONS
    payload, outgoing, samples = bytearray(b"x" * SIZE), queue.SimpleQueue(), []
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        replies = channel.stream_stream("/Floor/Echo")(iter(outgoing.get, None))
        deadline = time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < deadline:
            outgoing.put(bytes(payload))
            next(replies)
            samples.append(time.perf_counter() - start)
        outgoing.put(None)
    return statistics.median(samples) * 1e6


if __name__ == "__main__":
    keep_freed_memory_warm()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    port = ours.recv()
    found = {name: [] for name in ("bare stream", *BACKENDS)}
    for _ in range(ROUNDS):
        found["bare stream"].append(median_of_a_round(port))
        for row in measure(BACKENDS, ["1MiB"], 1, SECONDS):
            found[row["backend"]].append(row["median_us"])
    ours.send(None)
    process.join()
    peer = statistics.median(found["tensorpipe-tcp"])
    for name, medians in found.items():
        median = statistics.median(medians)
        print(f"{name}: {median:.0f} us, {median / peer:.2f} of TensorPipe's")
