"""Real links joined by a seeded network that drops, repeats and reorders frames."""

import collections
import itertools

import msgpack

from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.link import Link


class Network:
    def __init__(self, random, workers, deliver):
        self.random = random
        self.alive = set(workers)
        self.links = {pair: Link() for pair in itertools.permutations(workers, 2)}
        self.open_pairs = None  # or those between which frames can pass
        self.harm = collections.Counter()
        self._deliver = deliver
        self._frames = []

    def send(self, source, target, message, large=False):
        """A large message takes the bulk lane, where small ones can overtake it."""
        if (link := self.links.get((source, target))) is None:
            return
        body = msgpack.packb(message)
        if large:
            frame = link.add_bulk(Kind.CALL, body, ())
        else:
            frame = link.add_small(Kind.CALL, body, (), len(body))
        if frame:
            self._frames.append((source, target, frame))

    def kill(self, worker):
        """What it has already put on the wire may still arrive."""
        self.alive.remove(worker)
        self.links = {p: link for p, link in self.links.items() if p[0] != worker}

    def hang_up(self, survivor, dead):
        self.links.pop((survivor, dead), None)

    def is_quiet(self):
        return all(
            link.is_drained()
            for pair, link in self.links.items()
            if pair[1] in self.alive and self._is_open(pair)
        )

    def _is_open(self, pair):
        if self.open_pairs is None:
            return True
        return frozenset(pair) in self.open_pairs and pair[::-1] in self.links

    def step(self):
        random = self.random
        if not self._frames or random.random() < 0.3:
            if pairs := list(filter(self._is_open, self.links)):
                link = self.links[pair := random.choice(pairs)]
                link.tick()
                self._frames += [(*pair, frame) for frame in link.take_frames()]
            return
        index = random.randrange(len(self._frames))
        source, target, frame = self._frames[index]
        fate = random.choices(["dropped", "repeated", "delivered"], [15, 10, 75])[0]
        self.harm[fate] += 1
        self.harm["reordered"] += index > 0
        if fate != "repeated":
            del self._frames[index]
        is_cut = (
            self.open_pairs is not None
            and frozenset((source, target)) not in self.open_pairs
        )
        if (
            fate != "dropped"
            and not is_cut
            and (link := self.links.get((target, source)))
        ):
            for message in link.receive([frame]):
                self._deliver(
                    source, target, msgpack.unpackb(message.body, use_list=False)
                )

    def run_until(self, condition):
        for _ in range(200_000):
            if condition():
                return
            self.step()
        raise AssertionError("the network never got there")
