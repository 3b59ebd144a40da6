"""Decides, from what the ranks tell, whether a distributed program is wrong.

Nothing here does I/O or imports torch. `rpctest.watching` makes the events, `judge`
takes them, and a harness only carries them from the one to the other.
"""

import enum


class Check(enum.StrEnum):
    """The checks, by the names that turn them off, and the exact reach of each.

    **collectives.** The check sees calls from Python and C++, so also those of DDP,
    FSDP and DTensor. No call waits for it. These fail a run:

    - Ranks differ in a collective's operation, order, dtype, shape, reduction, root or
      split sizes, or a send and its receive differ in dtype or shape. Dimensions of
      size 1 do not count, and a flat buffer takes any shape of its size.
    - Ranks lay a tensor out differently for `all_reduce`, `reduce`, `broadcast` or
      `scatter`, which ignore strides.
    - Ranks gather or reduce different FSDP2 layers in one call, or the gradients of
      different parameters of one layer.
    - Ranks give `new_group` different members, as when only the members call it. This
      is not compared under `use_local_synchronization=True`.
    - A collective, send or receive still has no partner when the test ends.
    - Every rank waits for another. That is reported after about a second if each waits
      in `Work.wait`, inside torch or on the `cluster`, and none has another running
      thread, an alarm, an RPC in flight, or a child process other than a
      `DataLoader`'s. Any other hang is reported at the timeout, as a deadlock in NCCL
      usually is, since NCCL's `wait` does not block.

    A call that the backend refuses before it starts is no mistake, nor is anything in a
    group that has lost a rank to `cluster.kill`. An unmatched call passes if the test
    caught the error of its `wait`. It also passes if it times out, and its timeout is
    no longer than the test's (300 s at most under `dist_init`, and 60 s in ranks that
    another harness starts).

    The check follows a default group that spans all of a test's ranks, and its
    subgroups, but not a bare `ProcessGroupGloo`. Once a group has a receive from any
    source, its sends and receives are only counted.

    **replicas.** Each rank takes a checksum before every optimizer step, counting from
    1, and one at the end. Equal means bit for bit, and a replica on a GPU is copied to
    the host for each checksum. These tensors are compared, while their owner lives:

    - The parameters of a `DistributedDataParallel`, except those that it ignores.
      Buffers are not compared.
    - Parameters that HSDP replicates, and replicated DTensors in an optimizer. FSDP1's
      are not followed.
    - A CPU tensor given to `DTensor.from_local` with `Replicate`, such as the input of
      a tensor-parallel layer, unless the tensor is changed later.
    - Those given to `declare_replicas`.

    Replicas fail only if they end apart and have never come back together, so the
    finding comes at the end, and these pass:

    - Local SGD that uses torch's averagers or `post_localSGD_hook`, that passes a
      weight to `all_reduce`, or whose replicas differed at one step and agreed later.
    - `ZeroRedundancyOptimizer`, and uneven inputs under `join`, where only the end is
      compared.
    - A rank that loads or casts a DDP model after the last step, as for an export,
      unless all ranks then run the wrapper.
    - A run in which a collective has raised an error.

    If one rank alone changes weights through `.data` at the end, as when it merges an
    adapter, have it work on a copy of the model.

    **buffers.** A call with `async_op=True`, an `isend` or an `irecv` is in flight
    until its `wait()`, its `get_future()` or a true `is_completed()`. These fail:

    - The calling thread reads or changes the result in flight, through an operator,
      another collective or `tolist`, on any view of that memory.
    - An input is changed or freed in flight. A checksum at `wait()` sees changes by
      NumPy and by other threads too.
    - Nobody has waited by the end of the run.
    - A view with gaps, such as `x[:, 0]`, goes where gloo would take the wrong
      elements, asynchronously or not: to `all_reduce`, `broadcast`, `reduce` or
      `scatter`, or as the output of `reduce_scatter` or `all_to_all_single`.

    Only CPU tensors are followed, in calls that your code makes through the functions
    of `torch.distributed`. A read through NumPy or in a compiled kernel is not seen,
    nor is a use in the same backward pass as the hook that made the call.

    **files.** Two uses of a file, one of them a write, must be ordered by a chain of
    these signals:

    - `barrier`, `all_reduce` and the like order every member before every member. An
      asynchronous call does so at its `wait()`.
    - `broadcast` and `scatter` order the root before the others, `reduce` and `gather`
      the others before the root, and `send` the sender before the receiver.
    - The cluster's barriers and flags, stores, and multiprocessing's locks, events,
      queues and pipes order whoever signals before whoever waits.
    - A lock on a file (`flock`, `lockf`, `filelock`) orders its holders in turn.
    - Seeing that another file exists comes after whatever came before its creation.

    To write is to open a file so that it is emptied, as `"w"` and `torch.save` do, or
    to remove it. Appends, renames and changes in place (`"r+"`) always pass, as does
    safetensors' `save_file`, which renames. Other native code's files are not seen. To
    write in a folder that another rank made, a rank must be ordered after that, or have
    seen the folder. The check misses a rank that looks at a file or folder while
    another changes it, or that reads a renamed file too soon.

    The check gives up on a run in which ranks may have waited for each other unseen: if
    they make RPC calls, connect to sockets of their own, or form a default group of
    only some of a test's ranks.

    **errors.** An error in a function that `rpc_async` or `remote` ran, or in a
    future's callback, fails the run if its future or RRef is dropped unread. A call
    that timed out or lost its worker does not, nor does one that `DistributedOptimizer`
    or the training runner made. The check needs rpcbackends' own runtime, and does not
    see a future that a global variable still holds.

    Attributes:
        COLLECTIVES: The ranks' collectives match, and do not deadlock.
        REPLICAS: Tensors that are declared equal across ranks stay equal.
        BUFFERS: No tensor is used while a collective works on it.
        FILES: Ranks do not race for a file.
        ERRORS: Every error of a remote function or a callback is read.
    """

    COLLECTIVES = "collectives"
    REPLICAS = "replicas"
    BUFFERS = "buffers"
    FILES = "files"
    ERRORS = "errors"


PURPOSES = {
    Check.COLLECTIVES: "compare the collectives that the ranks call",
    Check.REPLICAS: "compare the tensors that are declared equal across ranks",
    Check.BUFFERS: "watch the tensors that collectives work on",
    Check.FILES: "look for files that ranks use in no fixed order",
    Check.ERRORS: "fail for an error in a remote function or callback that nobody read",
}
