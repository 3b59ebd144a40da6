"""Races in the runtime that the search found, each in its narrowest form."""

from rpcbackends._scheduling.waiting import Notifier


def test_notify_returns_though_its_waiter_comes_straight_back():
    notifier, wakes = Notifier(), []

    class EagerWaiter:
        """As a waiter that runs, and waits again, the moment that it is woken."""

        def release(self):
            wakes.append(self)
            if len(wakes) < 100:
                notifier.waiters[EagerWaiter()] = True

    notifier.waiters[EagerWaiter()] = True
    notifier.notify()
    assert len(wakes) == 1
