"""Repair under kills, full disks, other repairs, live writers, links and permissions."""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import pytest

from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.tracking import check_store, repair_store, restore_store
from monai_ddp_ext.tracking.filestore import liveness
from tests.tracking.damages import everything_at_once
from tests.tracking.stores import LATE, OTHER, RUN, Store, age, append, change, put, snapshot
from tests.waiting import wait_until

CHANGES = {"os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"}


def start(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except DDPExtError:
        os._exit(1)
    except BaseException:
        traceback.print_exc()
        os._exit(2)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def at_each_change(action):
    def hook(event, arguments):
        if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            action(event, arguments)

    os.fsync = lambda descriptor: None  # a killed process loses nothing that it wrote, and syncing is slow
    sys.addaudithook(hook)


def killed_at(number, work):
    def run():
        count = itertools.count()
        at_each_change(lambda *_: next(count) == number and os.kill(os.getpid(), signal.SIGKILL))
        work()

    code = finish(start(run))
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.fixture
def far_folder(tmp_path):
    """A folder on another file system."""
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


class Trials:
    """The same damaged store again and again, with what it must be after a repair and after a restore."""

    def __init__(self, folder, quarantine=None):
        self.folder, self.quarantine = folder, quarantine
        self.damaged = snapshot(self.reset())
        self.repair()
        self.repaired = snapshot(self.root)

    def reset(self):
        for folder in filter(None, (self.folder, self.quarantine)):
            shutil.rmtree(folder, ignore_errors=True)
        store = Store(self.folder / "mlruns")
        everything_at_once(store)
        self.root = age(store.root)
        return self.root

    def repair(self):
        if not repair_store(self.root, self.quarantine).ok:
            raise DDPExtError

    def restore(self):
        restore_store(self.root, self.quarantine)

    def expect_recovery(self, context):
        self.repair()
        assert snapshot(self.root) == self.repaired, context
        self.restore()
        assert snapshot(self.root) == self.damaged, context


@pytest.fixture(params=["beside", "another disk"])
def trials(request, tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    far = request.getfixturevalue("far_folder") / "q" if request.param == "another disk" else None
    return Trials(tmp_path / "trial", far)


def test_killed_at_any_point_the_next_repair_finishes(trials):
    for number in itertools.count():
        trials.reset()
        if not killed_at(number, trials.repair):
            break
        trials.expect_recovery(f"killed at change {number}")
    assert number > 30


def test_killed_at_any_point_the_next_restore_finishes(trials):
    for number in itertools.count():
        trials.reset()
        trials.repair()
        if not killed_at(number, trials.restore):
            break
        if snapshot(trials.root) != trials.damaged:
            trials.restore()
        assert snapshot(trials.root) == trials.damaged, f"killed at change {number}"
    assert number > 10


def test_a_disk_that_fills_at_any_point_loses_nothing(trials):
    def fill_at(number):
        count = itertools.count()

        def refuse(event, _):
            if event in ("open", "os.mkdir", "os.link") and next(count) >= number:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        at_each_change(refuse)
        trials.repair()

    for number in itertools.count(step=3):
        trials.reset()
        if (code := finish(start(lambda number=number: fill_at(number)))) == 0:
            break
        assert code == 1
        trials.expect_recovery(f"full at write {number}")
    assert number > 30


@pytest.mark.parametrize("limit", [0, 60, 200, 450, 900])
def test_writes_that_stop_half_way_lose_nothing(limit, trials):
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        trials.repair()

    trials.reset()
    assert finish(start(limited)) == 1
    trials.expect_recovery(limit)


def test_repairs_may_run_side_by_side(trials):
    for _ in range(3):
        trials.reset()
        assert [finish(pid) for pid in [start(trials.repair) for _ in range(4)]] == [0] * 4
        trials.expect_recovery("four at once")


def test_a_live_stock_writer_loses_no_point(store, stock, tmp_path):
    change(store.meta, status=1)
    live = store.run / "metrics" / "live"
    stock.send("log_until", store.root.as_uri(), RUN, tmp_path / "stop")
    try:
        wait_until(live.exists)
        for _ in range(8):
            with live.open("ab") as metric:
                metric.write(b"broken\n")
            assert repair_store(store.root).repaired
    finally:
        put(tmp_path / "stop", "")
        logged = stock.receive()
    steps = [point[3] for point in stock.read(store.root)["runs"][RUN]["points"] if point[0] == "live"]
    assert sorted(steps) == list(range(logged))


def test_points_written_to_the_replaced_file_are_carried_over_once(store, monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 0.05)
    sound = store.loss.read_bytes()
    store.log("broken\n")
    with store.loss.open("ab", buffering=0) as stalled_writer:
        assert repair_store(store.root).ok
        stalled_writer.write(b"%d 0.5 5\n" % LATE)
    assert [repair_store(store.root).late_points for _ in range(2)] == [1, 0]
    assert store.loss.read_bytes() == sound + b"%d 0.5 5\n" % LATE


def test_a_write_during_the_swap_is_carried_over(store, far_folder):
    sound = store.loss.read_bytes()
    store.log(f"{LATE} 0.")

    def repair_beside_writer():
        def write_now(event, arguments):
            if event == "os.rename" and arguments[1] == str(store.loss):
                with store.loss.open("ab") as writer:
                    writer.write(b"%d 0.5 5\n" % LATE)

        at_each_change(write_now)
        repair_store(store.root, far_folder)

    assert finish(start(repair_beside_writer)) == 0
    assert store.loss.read_bytes() == sound + b"%d 0.5 5\n" % LATE


@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
def test_a_line_that_its_writer_still_holds_is_left_alone(store, monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 0.05)
    with store.loss.open("ab", buffering=0) as writer:
        writer.write(b"%d 0." % LATE)
        report = repair_store(store.root)
        assert report.damage == [] and [note.kind for note in report.notes] == ["being_written"]
        writer.write(b"5 5\n")
    assert store.loss.read_bytes().endswith(b"\n%d 0.5 5\n" % LATE)


@pytest.mark.parametrize("target", ["loss", "meta"])
def test_a_fresh_file_gets_time_to_become_whole(target, store, monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 60)
    change(store.meta, status=1)
    path, before = getattr(store, target), snapshot(store.root)
    whole = path.read_bytes()
    put(path, whole[:-8])

    def complete():
        with path.open("ab") as writer:
            writer.write(whole[-8:])

    writer = threading.Timer(0.3, complete)
    writer.start()
    report = repair_store(store.root)
    writer.join()
    assert report.damage == [] and snapshot(store.root) == before


def test_permissions_and_owner_are_kept(store):
    owner = (4321, 4322) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    store.log("17")
    store.meta.unlink()
    for path, mode in ((store.loss, 0o440), (store.run, 0o770)):
        os.chown(path, *owner)
        path.chmod(mode)
    store.root.chmod(0o750)
    session = repair_store(age(store.root)).quarantine
    for path, mode in ((store.loss, 0o440), (store.meta, 0o660)):
        assert (path.stat().st_mode & 0o777, path.stat().st_uid, path.stat().st_gid) == (mode, *owner)
    assert session.stat().st_mode & 0o777 == 0o750


def test_nothing_is_written_through_a_link_that_leaves_the_store(store, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    for inner in (store.loss, store.experiment / OTHER):
        inner.symlink_to(inner.rename(outside / inner.name))
    for metric in (outside / "loss", outside / OTHER / "metrics" / "loss"):
        append(metric, "17")
    put(outside / OTHER / "params" / ".DS_Store", "x")
    put(outside / OTHER / "meta.yaml", "")
    before, inside = snapshot(age(outside)), snapshot(store.root)
    report = repair_store(store.root)
    assert snapshot(outside) == before
    assert [finding.kind for finding in report.repaired] == ["cut_line"] and not store.loss.is_symlink()
    assert len(report.left) == 3 and all("leads out of the store" in finding.detail for finding in report.left)
    restore_store(store.root)
    assert snapshot(store.root) == inside


def test_a_named_pipe_is_never_opened(store):
    os.mkfifo(store.run / "metrics" / "pipe")
    assert [finding.kind for finding in repair_store(store.root).repaired] == ["stray"]


def test_what_cannot_be_read_or_written_is_reported_and_the_rest_is_repaired():
    def as_user():
        if os.geteuid() == 0:
            os.chown(folder, 4321, 4321)
            os.setuid(4321)
        store = Store(Path(folder, "mlruns"))
        store.log("17")
        append(store.run / "metrics" / "val" / "dice", "17")
        (store.run / "metrics" / "val").chmod(0o500)
        (store.run / "params" / "epochs").chmod(0)
        (store.experiment / OTHER).chmod(0)
        report = repair_store(store.root)
        assert [finding.path[-4:] for finding in report.repaired] == ["loss"]
        assert sorted(finding.kind for finding in report.left) == ["cut_line", "no_access", "no_access"], report.left

    with tempfile.TemporaryDirectory() as folder:
        assert finish(start(as_user)) == 0


def test_the_quarantine_must_lie_outside_the_store(store, tmp_path):
    store.log("17")
    (tmp_path / "alias").symlink_to(store.experiment)
    before = snapshot(store.root)
    for folder in (store.root, store.root / "q", tmp_path / "alias" / "q"):
        with pytest.raises(UsageError, match="inside the store"):
            repair_store(store.root, folder)
    assert snapshot(store.root) == before


def test_two_stores_may_share_a_quarantine(store, tmp_path):
    second = Store(tmp_path / "second")
    for one in (store, second):
        one.log("17")
        repair_store(one.root, tmp_path / "q")
    restore_store(store.root, tmp_path / "q")
    assert not check_store(store.root).ok and check_store(second.root).ok
