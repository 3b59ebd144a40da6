"""The rendezvous of a ring.

If every rank read every key, the store would get n² requests. So rank 0 alone reads
them, and writes summaries for the rest.
"""

import json

from rpcbackends._group.joining.rendezvous import Rendezvous, WorkerRecord


class RelayedRendezvous(Rendezvous):
    """Rank 0 acts as in a small group. Any other makes a fixed number of requests."""

    _summary = ""

    def _agree(self, mine: WorkerRecord, records: dict[int, WorkerRecord]) -> bool:
        if mine.rank:
            return self._read_summary(mine, records)
        digest = self._digest
        has_agreed = super()._agree(mine, records)
        if self._digest != digest:
            in_order = [records[rank] for rank in sorted(records)]
            self._store.set(f"{self._digest}/records", json.dumps(in_order))
        summary = json.dumps([self._digest, sorted(self._missing)])
        if summary != self._summary or not digest:
            self._store.set("summary", summary)
            self._summary = summary
        return has_agreed

    def _read_summary(
        self, mine: WorkerRecord, records: dict[int, WorkerRecord]
    ) -> bool:
        store = self._store
        self._check_own_record(
            mine, WorkerRecord.decode(store.get(f"rank/{mine.rank}"))
        )
        if not store.check(["summary"]):
            self._note_conflict(mine)
            return False
        digest, missing = json.loads(store.get("summary"))
        self._missing = set(missing) - {mine.rank} or {0}
        if digest and digest != self._digest:
            self._digest = digest
            found = json.loads(store.get(f"{digest}/records"))
            records.clear()
            records.update(enumerate(WorkerRecord(*fields) for fields in found))
            if records.get(mine.rank) == mine:  # or it is a summary of an earlier group
                store.set(f"view/{mine.rank}", digest)
        return records.get(mine.rank) == mine and not missing

    def _note_conflict(self, mine: WorkerRecord) -> None:
        """Report another world size to rank 0, which may not look at our rank's key."""
        if self._store.check(["rank/0"]):
            first = WorkerRecord.decode(self._store.get("rank/0"))
            if first.world_size != mine.world_size:
                self._store.set(f"conflict/{first.id}", mine.encode())

    def _announce(self, answer: dict[str, str]) -> None:
        super()._announce(answer)
        if self._location.rank == 0 and "error" in answer:
            self._store.set(f"{self._digest}/all", json.dumps([[0, answer]]))

    def _read_answers(self) -> dict[int, dict[str, str]]:
        key = f"{self._digest}/all"
        if self._location.rank:
            is_there = self._store.check([key])
            return dict(json.loads(self._store.get(key))) if is_there else {}
        answers = super()._read_answers()
        has_failed = any("error" in answer for answer in answers.values())
        if has_failed or len(answers) == self._location.world_size:
            self._store.set(key, json.dumps(list(answers.items())))
        return answers

    def report_connected(self) -> None:
        with self._reaching_the_store():
            self._store.set(f"{self._digest}/connected/{self._location.rank}", "")
            self._store.add(f"{self._digest}/connected", 1)

    def count_unconnected(self) -> int:
        with self._reaching_the_store():
            count = self._store.add(f"{self._digest}/connected", 0)
        return (self._location.world_size or 0) - count

    def unconnected(self) -> list[int]:
        with self._reaching_the_store():
            found = self._read_each(f"{self._digest}/connected")
        return [r for r in range(self._location.world_size or 0) if r not in found]
