"""Deliver the spools whose writers have gone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.tracking.writer.failures import ItemsWaiting
from monai_ddp_ext.tracking.writer.spool import Header, Spool, Status
from monai_ddp_ext.tracking.writer.upload import Delivery


def deliver_leftovers(
    spools: Sequence[tuple[Path, Header]], status: Status | None, policy: str | None = None, uri: str | None = None
) -> Iterator[tuple[Path, Header, Exception | None]]:
    """Yield each spool that has no owner, with the error that keeps it, if any. One that fails stops no other run.

    Artifacts go in a second round, since an upload can take minutes to fail. The other arguments are `Delivery`'s.
    """
    for uploads in (False, True):
        stuck, again = set(), []
        for folder, header in spools:
            if header.token in stuck:  # A run's spools go in order.
                continue
            try:
                last = deliver_leftover(folder, status, 0, header.policy or policy, uri, uploads)
            except Exception as error:
                if isinstance(error, ItemsWaiting) and not uploads:
                    again.append((folder, header))
                else:
                    stuck.add(header.token)
                    yield folder, header, error
            else:
                if last:
                    yield folder, last, None
        spools = again


def deliver_leftover(
    folder: Path,
    status: Status | None,
    timeout: float = 0,
    policy: str | None = None,
    uri: str | None = None,
    uploads: bool = True,
    heir: Spool | None = None,
) -> Header | None:
    """Deliver and remove a spool. `status` ends its run, unless the writer already did.

    Returns its last header, or None if the spool has an owner. A spool that cannot be delivered stays, unless it has
    only held items left and `heir`, a later spool of its run, takes those.
    """
    spool = Spool.take_over(folder, timeout)
    if spool is None:
        return None
    try:
        if status:
            end_spool(spool, status)
        try:
            if len(spool) or spool.held or spool.header.status:
                Delivery(spool, True, policy, uri, uploads).deliver()
            if spool.held:
                raise ItemsWaiting("not all of its items have been taken")
        except ItemsWaiting:
            if heir is None:
                raise
            heir.hold(spool.held)
        spool.remove()
        return spool.header
    finally:
        spool.release()


def end_spool(spool: Spool, status: Status) -> None:
    """Give an ownerless spool the end that its writer could not, dated at its last sign of life."""
    if spool.header.status is None and spool.folder:
        ended = None
        with suppress(OSError):
            ended = max(int(spool.folder.stat().st_mtime * 1000), spool.header.started)
        spool.update(status=status, ended=ended)
