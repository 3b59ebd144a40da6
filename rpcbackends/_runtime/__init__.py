"""One worker's calls, actors, streams, RRefs and futures, over any transport.

`agent.py` builds the parts. Read `calling/calls.py` for the caller's side of a call,
and `serving/server.py` for the callee's. These words keep one meaning throughout:

    job            a call as its callee sees it (`jobs.py`)
    peer           a worker that can be sent to, be it another or this one
    incarnation    the id of one process in the group; a restarted worker gets a new one
    reader thread  takes messages from a connection, and must never block
    consumer       the code that iterates over a stream
    lease          how long a stream counts as in use after its consumer last read
    capture        copy a call's arguments, so that its caller may change them
    credits        the bytes of requests that a caller may have waiting on one callee
    room           a peer has room while little that was sent to it is unacknowledged
    park           put a task aside, on no thread, until a peer has room
    lane           small and large messages queue apart, so a small one can overtake
    open work      whatever a graceful shutdown must wait for
    shielded       signal handlers wait while such a function runs on the main thread

The agent hands each part its collaborators. A layer above joins in through these seams:

- `rpc/extensions.py` declares an `Extension`, of which each agent makes one. It can
  surround a served call (`around_call`, `around_function`), as compat does to raise
  torch's errors, and choose the class of the RRefs that arrive (`make_rref`).
- A `CallHook` is an extension's state on one side of one call, with a note on the wire.
  Autograd and the profiler use it.
- `carried_as` declares a message as a NamedTuple, and `Router.route` its handler. A
  message that does not fit its annotations ends the link, and the peer is blamed. An
  exception in a handler ends it too, since the message is lost, but is logged as this
  worker's own fault.

Actors, streams and broadcasts are calls, whose `CallOptions` say how they differ:

- An actor is an RRef, which a call carries along if a release could overtake it, and an
  `ActorRunner` on its owner that ends with the RRef. A caller numbers its calls to each
  actor, and the runner holds back any that comes early. As it starts calls, the actor
  has its callers restart the default timeouts of those still queued.
- A stream is numbered `Item`s, then the call's answer, which says how many there were.
  A `StreamAck` moves the window, and renews the consumer's lease.
- A cancel drops a queued job. A started job passes it on to its task and to the calls
  that it made. A cancel may overtake a large request, so the callee remembers it until
  a fence follows that request.
- On a timeout the caller tells the callee, which reports how far the call had come.
- A broadcast is encoded once, and up to four threads copy its large tensors.
"""
