"""Train a mixture of remote experts, and go on when two of them fail.

Each expert learns in its own server process. A third of the way in, one server is
killed and another starts to return NaN. The gate masks both out of its softmax.
"""

import argparse
import multiprocessing

import torch
from torch import nn

from rpcbackends.service import (
    ClientPool,
    Identity,
    ModuleHandler,
    Policy,
    Schema,
    TensorServer,
    TensorSpec,
)

EXPERTS = 4
FEATURES = 4
SCHEMA = Schema([TensorSpec(("batch", FEATURES))], TensorSpec(("batch", 1)))


def serve_expert(seed, trainer_key, pipe):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    expert = nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(expert.parameters(), lr=0.01)
    handler = ModuleHandler(expert, optimizer, schema=SCHEMA)
    with TensorServer({"expert": handler}, allow=[trainer_key]) as server:
        pipe.send(server.endpoint)
        while pipe.recv() == "break":
            with handler.lock, torch.no_grad():
                expert[-1].bias.fill_(torch.nan)
            pipe.send("broken")


def mixture(pool, endpoints, gate, x):
    results = pool.forward(endpoints, "expert", x, schema=SCHEMA)
    # A failed expert's output is zeros, which must not be averaged in.
    weights = gate(x).masked_fill(~results.mask, -torch.inf).softmax(dim=1)
    return (weights * torch.cat(results.outputs, dim=1)).sum(dim=1), results


def train(identity, servers, pipes, steps):
    torch.manual_seed(0)
    endpoints = [pipe.recv() for pipe in pipes]
    gate = nn.Linear(FEATURES, EXPERTS)
    optimizer = torch.optim.Adam(gate.parameters(), lr=0.01)
    losses = []
    with ClientPool(identity=identity, policy=Policy(on_failure="zeros")) as pool:
        for step in range(1, steps + 1):
            x = torch.randn(128, FEATURES)
            target = torch.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] - x[:, 3].abs()
            prediction, results = mixture(pool, endpoints, gate, x)
            loss = nn.functional.mse_loss(prediction, target)
            optimizer.zero_grad()
            loss.backward()  # The experts that answered take their own steps.
            optimizer.step()
            losses.append(loss.item())
            if step % 20 == 0 or step == steps // 3 + 1:
                codes = " ".join(code.name for code in results.codes)
                print(f"step {step}: loss {sum(losses) / len(losses):.3f}; {codes}")
                losses.clear()
            if step == steps // 3:
                print("Killing expert 0, and filling expert 1 with NaN")
                servers[0].kill()
                servers[0].join()
                pipes[1].send("break")
                pipes[1].recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=240)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    identity = Identity.generate()
    context = multiprocessing.get_context("forkserver")
    # Import once for all servers. An optimizer's first use would load the second.
    context.set_forkserver_preload(["rpcbackends.service", "torch._dynamo"])
    servers, pipes = [], []
    for seed in range(EXPERTS):
        ours, theirs = context.Pipe()
        args = seed, identity.public_key, theirs
        servers.append(context.Process(target=serve_expert, args=args, daemon=True))
        servers[-1].start()
        theirs.close()
        pipes.append(ours)
    train(identity, servers, pipes, steps)
    for server, pipe in zip(servers, pipes, strict=True):
        if server.is_alive():
            pipe.send("stop")
    for server in servers:
        server.join()


if __name__ == "__main__":
    main()
