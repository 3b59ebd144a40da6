"""Workers that a driver watches, feeds and replaces. Start reading at `pool.py`.

A worker has one life, whoever started its process, and each way of starting one has a
`Supervisor`. The roster decides who is alive. On a loss, the driver waits up to 2 s for
the keeper's report of the cause before it fails the calls. `close` is the shutdown's
vote, during which the driver polls the workers, to say what is awaited and to find one
that cannot vote. While an actor is rebuilt, each handle's `Recovery` holds calls back,
and asks the `ActorRestarter` on the driver for the next instance. A map is fed from its
consumer's thread; `pool.map` gives each worker an actor that holds the function.
"""
