"""Races for the simulator to find. Each lets most schedules pass."""

from tests.mutants.editing import Variant

RACES = [
    # A lock removed
    Variant(
        "pool_takes_work_without_its_lock",
        "calls",
        "_scheduling/executor.py:Executor.submit",
        old="with self._lock:",
        new="if True:",
    ),
    Variant(
        "rrefs_are_released_without_the_lock",
        "rrefs",
        "_runtime/references.py:References._release_from",
        old="with self._lock:",
        new="if True:",
    ),
    Variant(
        "vote_advances_on_a_stale_view",
        "lifecycle",
        "_group/leaving.py:GracefulShutdown._is_idle",
        old="list(self._group.live.values())",
        new="self._group.live.values()",
    ),
    # Two steps swapped
    Variant(
        "call_is_sent_before_it_is_listed",
        "calls",
        "_runtime/calling/sender.py:Sender.send",
        old="if not self._pending.add(call) or captured is None:",
        new="if captured and request.options is None:\n"
        "        self._transmit(call, request, captured, None)\n"
        "        self._pending.add(call)\n"
        "        return\n"
        "    if not self._pending.add(call) or captured is None:",
    ),
    Variant(
        "ballot_is_announced_before_it_is_counted",
        "lifecycle",
        "_group/leaving.py:GracefulShutdown._on_ballot",
        old="with self._lock:\n"
        "        self._vote.receive(sender.incarnation, *ballot)\n"
        "    self._group.changed.notify()",
        new="self._group.changed.notify()\n"
        "    with self._lock:\n"
        "        self._vote.receive(sender.incarnation, *ballot)",
    ),
    Variant(
        "caller_is_woken_before_its_answer_is_stored",
        "calls",
        "_runtime/calling/pending.py:PendingCalls._on_result",
        old="call.payload, call.headers, call.items = "
        "(value, result.headers, result.items)\n"
        "        call.bytes_received = value.size\n"
        "        self._end(call, None)",
        new="self._end(call, None)\n"
        "        call.payload, call.headers, call.items = "
        "(value, result.headers, result.items)\n"
        "        call.bytes_received = value.size",
    ),
    # A wake-up lost
    Variant(
        "waiter_enlists_after_it_has_looked",
        "lifecycle",
        "_scheduling/waiting.py:Notifier.wait_for",
        old="self.waiters[wakeup] = True\n"
        "        try:\n"
        "            if condition():\n"
        "                return True",
        new="try:\n"
        "            if condition():\n"
        "                return True\n"
        "            self.waiters[wakeup] = True",
    ),
    Variant(
        "waiter_misses_an_outcome_that_just_came",
        "futures",
        "_scheduling/outcome.py:Outcome._wait",
        old="bool(self._outcomes) or ",
        new="",
    ),
    Variant(
        "callback_misses_an_outcome_that_just_came",
        "futures",
        "_scheduling/outcome.py:Outcome.when_done",
        old="self._callbacks.append(callback)\n"
        "    if self._outcomes and self.withdraw(callback):",
        new="if not self._outcomes:\n"
        "        self._callbacks.append(callback)\n"
        "    else:",
    ),
    Variant(
        "woken_pool_thread_wakes_no_other",
        "calls",
        "_scheduling/executor.py:Executor._serve",
        old="if tasks and (not self._waking):",
        new="if False:",
    ),
    Variant(
        "work_ends_after_it_says_so",
        "lifecycle",
        "_scheduling/waiting.py:OpenWork.end",
        old="self.deadlines.pop(work, None)",
        new="self.changed.notify()\n    self.deadlines.pop(work, None)\n    return",
    ),
    # A value freed early, or never
    Variant(
        "release_overtakes_a_large_message",
        "rrefs",
        "_runtime/references.py:References.export",
        old="ordered and owner == to",
        new="owner == to",
    ),
    Variant(
        "release_that_overtakes_its_hold_is_forgotten",
        "rrefs",
        "_protocol/ledger.py:Ledger._remove_hold",
        old="account.released_early[hold] = None",
        new="pass",
    ),
    Variant(
        "fetch_that_overtakes_creation_is_forgotten",
        "rrefs",
        "_runtime/references.py:References.announce",
        old="if value is None:",
        new="if True:",
    ),
    Variant(
        "copies_from_a_dead_worker_are_not_audited",
        "node_failure",
        "_protocol/ledger.py:Ledger._audit",
        old="for survivor in self._live:",
        new="for survivor in ():",
    ),
    Variant(
        "shutdown_ignores_work_that_crosses_the_vote",
        "lifecycle",
        "_protocol/vote.py:ShutdownVote.is_over",
        old="not any(self._reports[self.round].values())",
        new="True",
    ),
]
