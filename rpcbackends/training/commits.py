"""How a checkpoint appears and disappears in one step, whenever a process dies."""

import contextlib
from collections.abc import Collection

from rpcbackends.training.checkpoints import MANIFEST
from rpcbackends.training.folders import Folder, LocalFolder, hidden_name

MARK = ".partial"


def _is_marked(names: Collection[str]) -> bool:
    """A folder that has lost its manifest has no mark, and so counts as damaged."""
    return MARK in names and MANIFEST not in names


class ByRenaming:
    """On a disk. A folder has a hidden name while it is written or removed."""

    def __init__(self, root: LocalFolder) -> None:
        self._root = root

    def is_uncommitted(self, names: Collection[str]) -> bool:
        return _is_marked(names)  # in a copy of what was at a URL

    def stage(self, name: str) -> Folder:
        staged = self._root / hidden_name()
        staged.location.mkdir()
        return staged

    def commit(self, staged: Folder, name: str, manifest: bytes) -> None:
        staged.stream(MANIFEST, [manifest], len(manifest))
        (self._root / staged.name).sync()
        self._root.rename(staged.name, name)
        self._root.sync()

    def abandon(self, staged: Folder) -> None:
        self.remove(staged.name)

    def remove(self, name: str) -> None:
        """The new name also stops any rank that is still writing there."""
        self._root.rename(name, doomed := hidden_name())
        self._root.remove(doomed)


class ByManifest:
    """At a URL, where a folder cannot be renamed. Its manifest commits it.

    A mark tells a folder that is being written or removed from one that is damaged.
    """

    def __init__(self, root: Folder) -> None:
        self._root = root

    def is_uncommitted(self, names: Collection[str]) -> bool:
        return not names or _is_marked(names)  # some stores keep an emptied folder

    def stage(self, name: str) -> Folder:
        staged = self._root / name
        staged.create()
        staged.write(MARK, b"")
        return staged

    def commit(self, staged: Folder, name: str, manifest: bytes) -> None:
        staged.publish(MANIFEST, manifest)
        with contextlib.suppress(OSError):  # beside a manifest it means nothing
            staged.remove(MARK)

    def abandon(self, staged: Folder) -> None:
        """The mark stays, so that a late rank never writes into another checkpoint."""
        if _is_marked(names := staged.entries()):
            for name in names.keys() - {MARK}:
                staged.remove(name)

    def remove(self, name: str) -> None:
        folder = self._root / name
        if was_committed := MANIFEST in folder.entries():
            folder.write(MARK, b"")
            folder.remove(MANIFEST)
        self.abandon(folder)
        self._root.remove(name)
        if not was_committed:
            folder.abort_uploads()  # a killed rank's parts would be billed for ever


def commits_in(root: Folder) -> ByRenaming | ByManifest:
    return ByRenaming(root) if isinstance(root, LocalFolder) else ByManifest(root)
