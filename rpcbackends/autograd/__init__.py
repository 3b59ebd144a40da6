"""Distributed autograd: gradients that flow through calls and RRefs.

**What works across a call.** Subclasses of `Parameter` and `Tensor`, scripted modules,
DTensors and the results of pending collectives all keep their gradients.

- `torch.compile` works around a call or a `RemoteModule`, where the graph breaks, and
  on the worker. `torch.jit.trace` and `torch.export` of a `RemoteModule` raise.
- `torch.func` works inside a call. Around a call, it and forward mode raise
  `SerializationError`.
- A tensor that was received in a context can be differentiated through only by that
  context's `backward`. `Tensor.backward`, `torch.autograd.grad` and other contexts
  raise there, so second derivatives cannot cross a call. `torch.autograd.grad` with
  respect to such a tensor works, also with `create_graph=True`.
- Checkpoints on one worker work, whether plain, reentrant, nested, selective or
  compiled. A checkpoint around a call needs `use_reentrant=False`, and raises if the
  call draws random numbers.
- FSDP2, tensor parallelism and DDP work as a `RemoteStage`. FSDP2 with a reentrant
  checkpoint works for one microbatch in a pass, and raises for more.
- `DistributedDataParallel` averages the gradients in the context. Such a module serves
  one pass at a time, and with `find_unused_parameters` it cannot make calls. Its
  process group is kept until its reducer has gone, since torch can deadlock when the
  reducer frees a gloo group.
- A hook from `register_post_accumulate_grad_hook` finds the context's gradient in
  `.grad` while it runs. Under compat, as in torch, a pass skips that hook.
- If arguments require grad and overlap in memory, autograd raises when the callee
  changes them in place.
- Inside another library's reentrant function, a hidden leaf that is no `Parameter` gets
  its gradient in `.grad`, since it cannot be told from the function's detached inputs.

**Random numbers in checkpoints.** torch rewinds the default generator for a
recomputation, which goes wrong as soon as another thread draws. So in a context or a
served call, each random operator of a checkpoint runs on a private copy of the
generator, through a dispatch mode in Python. While nothing else draws, a seed gives
exactly the numbers of a local run. When something does, the checkpoint goes on with
independent numbers. This is tested on the CPU only, and on MPS torch's own mechanism
stays in place.

- An operator that takes no generator, such as a custom one or CUDA's fused attention
  with dropout, is repeated on the shared generator and checked. If another thread drew
  while it ran, the pass raises and names it.
- Other libraries' checkpoints, and subclasses of `CheckpointFunction` with their own
  `backward`, rewind the generator themselves. They are right only while a worker runs
  its forwards one at a time and serves one pass at a time, and nothing detects it when
  they are not.
- On Python 3.11, torch's `get_rng_state` can deadlock beside a thread that uses the
  same generator, if garbage is collected inside it. In served functions, read
  `generator.clone_state().get_state()` instead.
- With torch 2.7, a compiled function inside an eager checkpoint raises
  `CheckpointError`.

**How it works.** In the forward, each tensor that leaves a worker and requires grad
gets a Send node and a number, and each message that arrives gets a Recv node. A tensor
travels with its ancestors: one bitmap per worker of the sends that its gradient will
reach. The walk that finds them enters each node once per context, and joins the sends
that share a node into components. It also breaks long paths, so that freeing a deep
graph cannot overflow the stack.

The ancestors of the roots are exactly the sends that take part in a backward pass, so
an unused result costs no message. Every gradient message carries that set, and a worker
plans its part when the first one arrives. A component that is fed by one message is one
ordinary run of torch's engine. A worker's other components share one run, in which a
node called a gate waits for each message, latest sent first. A gate has sequence number
zero, so the engine runs it only when it can run nothing else, and the latest
outstanding message never depends on a blocked worker. A hook on each leaf diverts its
gradient into the context.

A pass sends one message for each forward message that it goes through, and at most one
report per worker. A worker that waits at a gate parks one thread, which is not one of
those that serve calls. The private parts of torch that all this needs are in
`rpcbackends/_torch.py`, which names any that a torch lacks.
"""

# In the forward, `extension` joins each call of a context, and `graph` records the
# tensors that cross as the `nodes` Send and Recv. In the backward, `plan` divides a
# worker's share of the graph into runs of torch's engine, `passes` executes them as
# gradients arrive, and `gradients` keeps what reaches the leaves. `contexts` opens and
# releases contexts. The other modules make one feature of torch work in a pass.

from rpcbackends.autograd.api import backward, context, get_gradients

__all__ = ["backward", "context", "get_gradients"]
