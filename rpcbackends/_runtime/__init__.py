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
"""
