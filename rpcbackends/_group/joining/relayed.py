"""The rendezvous of a large group: rank 0 reads every key, and sums them up."""

import json

from rpcbackends._group.joining.rendezvous import Record, Rendezvous


class RelayedRendezvous(Rendezvous):
    """Any other rank asks the store the same few things, whatever the group's size."""

    _summary = ""

    def _agree(self, mine: Record, records: dict[int, Record]) -> bool:
        if mine.rank:
            return self._follow(mine, records)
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

    def _follow(self, mine: Record, records: dict[int, Record]) -> bool:
        store = self._store
        self._check_own_place(mine, Record.decode(store.get(f"rank/{mine.rank}")))
        if not store.check(["summary"]):
            self._note_conflict(mine)
            return False
        digest, missing = json.loads(store.get("summary"))
        self._missing = set(missing) - {mine.rank} or {0}
        if digest and digest != self._digest:
            self._digest = digest
            found = json.loads(store.get(f"{digest}/records"))
            records.clear()
            records.update(enumerate(Record(*fields) for fields in found))
            if records.get(mine.rank) == mine:  # or it is a summary of an earlier group
                store.set(f"view/{mine.rank}", digest)
        return records.get(mine.rank) == mine and not missing

    def _note_conflict(self, mine: Record) -> None:
        """A rank 0 that expects a small group would never look at our record."""
        if self._store.check(["rank/0"]):
            first = Record.decode(self._store.get("rank/0"))
            if first.world_size != mine.world_size:
                self._store.set(f"conflict/{first.id}", mine.encode())

    def _announce(self, answer: dict[str, str]) -> None:
        super()._announce(answer)
        if self._point.rank == 0 and "error" in answer:
            self._store.set(f"{self._digest}/all", json.dumps([[0, answer]]))

    def _read_answers(self) -> dict[int, dict[str, str]]:
        key = f"{self._digest}/all"
        if self._point.rank:
            is_there = self._store.check([key])
            return dict(json.loads(self._store.get(key))) if is_there else {}
        answers = super()._read_answers()
        has_failed = any("error" in answer for answer in answers.values())
        if has_failed or len(answers) == self._point.world_size:
            self._store.set(key, json.dumps(list(answers.items())))
        return answers

    def report_connected(self) -> None:
        with self._reaching_the_store():
            self._store.set(f"{self._digest}/connected/{self._point.rank}", "")
            self._store.add(f"{self._digest}/connected", 1)

    def count_unconnected(self) -> int:
        with self._reaching_the_store():
            count = self._store.add(f"{self._digest}/connected", 0)
        return (self._point.world_size or 0) - count

    def unconnected(self) -> list[int]:
        with self._reaching_the_store():
            found = self._read_each(f"{self._digest}/connected")
        return [r for r in range(self._point.world_size or 0) if r not in found]
