"""Teaches a language model to write about food, by GRPO, though a generator is killed.

    pip install transformers; python examples/grpo.py

With --connect it waits for two processes of `rpcbackends worker --pool` instead,
whose launcher must restart them.
With --undisturbed it kills nothing, and prints the same digest of the weights.
"""

import argparse
import contextlib
import functools
import hashlib
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rpcbackends import rpc
from rpcbackends.errors import WorkerLostError

PROMPTS = "This morning I", "The best thing about", "We went out to", "She asked for"
FOOD = r"\b(food|eat|ate|dinner|lunch|breakfast|coffee|pizza|restaurant)\b"
GROUP, TOKENS, BETA = 8, 12, 0.02


def load(name):
    torch.set_num_threads(1)  # so that sums round alike on every worker
    return AutoModelForCausalLM.from_pretrained(name).eval()


class Generator:
    def __init__(self, name, topic):
        self.topic = re.compile(topic)
        self.model, self.tokenizer = load(name), AutoTokenizer.from_pretrained(name)

    def set_weights(self, weights):
        self.model.load_state_dict(weights)

    def sample(self, task):
        """Return a group of completions and their rewards. The seed decides them."""
        prompt, seed = task
        torch.manual_seed(seed)
        inputs = self.tokenizer([prompt] * GROUP, return_tensors="pt")
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        tokens = self.model.generate(**inputs, **lengths, do_sample=True, top_k=0)
        texts = self.tokenizer.batch_decode(tokens[:, -TOKENS:])
        rewards = [len(self.topic.findall(text)) for text in texts]
        return tokens, torch.tensor(rewards, dtype=torch.float)


def log_probs(model, tokens):
    logits = model(tokens[:, :-1]).logits[:, -TOKENS:]
    return logits.log_softmax(-1).gather(-1, tokens[:, -TOKENS:, None]).squeeze(-1)


class Learner:
    def __init__(self, name):
        self.model, self.reference = load(name), load(name).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=5e-5)

    def weights(self):
        return self.model.state_dict()

    def learn(self, groups):
        """One update for each batch, so GRPO's ratio is 1 and needs no clipping."""
        self.optimizer.zero_grad()
        for tokens, rewards in groups:
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            own = log_probs(self.model, tokens)
            gap = log_probs(self.reference, tokens) - own
            loss = BETA * (gap.exp() - gap - 1) - advantages[:, None] * own
            (loss.mean() / len(groups)).backward()
        self.optimizer.step()

    def digest(self):
        found = hashlib.sha256()
        for weight in self.model.parameters():
            found.update(weight.detach().numpy())
        return found.hexdigest()[:16]


def train(pool, name, steps, is_disturbed, topic=FOOD):
    learner = rpc.actor("driver", Learner, (name,))
    weights = learner.weights().wait()
    generators = pool.actors(
        Generator, (name, topic), on_restart=lambda g: g.set_weights(weights)
    )
    for step in range(steps):
        tasks = [(prompt, step * len(PROMPTS) + n) for n, prompt in enumerate(PROMPTS)]
        groups = []
        for group in generators.map("sample", tasks, retries=2):
            groups.append(group)
            if is_disturbed and step == steps // 2 and len(groups) == 1:
                pool.kill(pool.workers[-1])
        learner.learn(groups).wait()
        weights = learner.weights().wait()
        for update in generators.all.set_weights(weights):
            with contextlib.suppress(WorkerLostError):  # `on_restart` makes up for it
                update.wait()
        reward = torch.cat([rewards for _, rewards in groups]).mean()
        print(f"step {step}: mean reward {reward:.2f}", flush=True)
    return learner.digest().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--connect", action="store_true")
    parser.add_argument("--undisturbed", action="store_true")
    options = parser.parse_args()
    start = rpc.connect if options.connect else functools.partial(rpc.spawn, restarts=1)
    with start(2, options=rpc.RpcBackendOptions(rpc_timeout=600)) as pool:
        digest = train(pool, options.model, options.steps, not options.undisturbed)
    print("weights", digest)
