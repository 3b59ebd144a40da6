"""Threads, timers and waits.

A worker has these threads, besides those of its backend:

- A reader and a writer for each peer, in a group of up to four or on a connection with
  no `descriptor`. Otherwise two I/O threads serve all peers. None runs user code.
- The worker pool runs functions and generators. A thread that waits for a call, or for
  its consumer, gives up its slot, and the pool's bound rises when its queue is stuck.
- The callback pool runs futures' callbacks, `to_here` replies and finalizers, so that
  none queues behind functions. The autograd pool runs this worker's part in others'
  backward passes.
- One event loop, made on demand, runs the coroutines of plain calls. An actor has up to
  `concurrency` threads, and its own loop if it has coroutines.
- One thread each runs timers, releases dropped RRefs and accepts connections, and each
  new connection has one until its handshake ends.

All are daemons, so a worker can still serve from `atexit`, and a forgotten `shutdown`
blocks no exit. Each task of a pool starts with no context variables. A thread that a
task leaves in one of torch's modes is replaced.

Python drops an exception that a signal handler raises in a finalizer. So an RRef or a
buffer that goes is put on a queue by a weak reference's callback, and other finalizers
use `@finalizer` or our `finalize`, which have the exception raised after them. So does
a generator that cleans up after a program has dropped it.
`make signals` sends a real SIGINT at every line of each operation in turn.
"""
