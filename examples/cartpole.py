"""Trains a policy on CartPole with three actors, one of which is killed midway.

pip install gymnasium; python examples/cartpole.py
"""

import collections
import statistics

import gymnasium
import torch
from torch.distributions import Categorical

from rpcbackends import rpc
from rpcbackends.errors import WorkerLostError

GOAL, MOST_STEPS, EPISODES, DISCOUNT = 195, 300, 4, 0.99


def new_policy():
    layers = torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)
    return torch.nn.Sequential(*layers)


class Player:
    def __init__(self):
        self.env = gymnasium.make("CartPole-v1", max_episode_steps=250)
        self.policy = new_policy().requires_grad_(False)

    def set_weights(self, weights):
        self.policy.load_state_dict(weights)

    def play(self, seed):
        """Return an episode's states, actions and discounted returns."""
        torch.manual_seed(seed)
        state, _ = self.env.reset(seed=seed)
        states, actions, ended = [], [], False
        while not ended:
            states.append(torch.from_numpy(state))
            actions.append(int(self.policy(states[-1]).softmax(0).multinomial(1)))
            state, _, fell, timed_out, _ = self.env.step(actions[-1])
            ended = fell or timed_out
        returns = (DISCOUNT ** torch.arange(len(states))).cumsum(0).flip(0)
        return torch.stack(states), torch.tensor(actions), returns


def learn(policy, optimizer, episodes):
    states, actions, returns = map(torch.cat, zip(*episodes, strict=True))
    advantages = (returns - returns.mean()) / returns.std()
    loss = -(Categorical(logits=policy(states)).log_prob(actions) * advantages).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main():
    torch.manual_seed(0)
    policy = new_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    scores, seeds = collections.deque(maxlen=100), iter(range(10**9))
    with rpc.spawn(3, restarts=1) as pool:
        players = pool.actors(Player)
        for step in range(MOST_STEPS):
            updates, games = [], []
            for player in players:
                # An actor's calls run in order, so no game uses stale weights.
                updates.append(player.set_weights(policy.state_dict()))
                games += [player.play(next(seeds)) for _ in range(EPISODES)]
            if step == 5:
                print("killing worker1")
                pool.kill("worker1")
            episodes = []
            for number, game in enumerate(games):
                try:
                    updates[number // EPISODES].wait()  # or it played with no weights
                    episodes.append(game.wait())
                except WorkerLostError as error:
                    print(f"step {step}: lost a game on {error.worker}")
            learn(policy, optimizer, episodes)
            scores.extend(len(actions) for _, actions, _ in episodes)
            if (mean := statistics.mean(scores)) >= GOAL:
                print(f"step {step}: mean return {mean:.0f} over {len(scores)} games")
                return
    raise SystemExit(f"the mean return is only {mean:.0f}")


if __name__ == "__main__":
    main()
