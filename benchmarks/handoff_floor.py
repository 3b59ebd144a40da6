"""The least that a call can cost here: its four wake-ups, and nothing else.

One byte goes over a Unix socket to a reader thread, which wakes a worker thread. That
answers, and a reader thread wakes the caller.
"""

import os
import queue
import socket
import statistics
import threading
import time

ROUNDS, CALLS = 9, 2000


def read_in_background(connected: socket.socket) -> queue.SimpleQueue:
    arrived: queue.SimpleQueue = queue.SimpleQueue()

    def read() -> None:
        while data := connected.recv(1):
            arrived.put(data)
        arrived.put(None)

    threading.Thread(target=read, daemon=True).start()
    return arrived


def median_of_a_round() -> float:
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        for request in iter(read_in_background(theirs).get, None):
            theirs.send(request)
        os._exit(0)
    replies, samples = read_in_background(ours), []
    for _ in range(CALLS):
        start = time.perf_counter()
        ours.send(b"x")
        replies.get()
        samples.append(time.perf_counter() - start)
    ours.shutdown(socket.SHUT_RDWR)
    os.waitpid(child, 0)
    replies.get()
    return statistics.median(samples) * 1e6


if __name__ == "__main__":
    medians = sorted(median_of_a_round() for _ in range(ROUNDS))
    middle = statistics.median(medians)
    print(f"{middle:.0f} us; rounds from {medians[0]:.0f} to {medians[-1]:.0f}")
