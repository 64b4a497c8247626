"""Parts of a store that lie on a disk that is not mounted."""

import pytest
from click.testing import CliRunner

from monai_ddp_ext.cli import main
from monai_ddp_ext.tracking import check_store, migrate_store, repair_store
from monai_ddp_ext.tracking.prepare import repair_and_log
from tests.tracking.stores import LIVER, RUN, age, points_of, put, snapshot

PARTS = [LIVER, f"{LIVER}/{RUN}", *(f"{LIVER}/{RUN}/{name}" for name in ("metrics", "metrics/loss", "meta.yaml"))]


def unmount(store, part):
    """Returns the function that mounts the disk again."""
    disk, link = store.root.with_name("disk"), store.root / part
    disk.mkdir()
    link.symlink_to(link.rename(disk / link.name))
    away = disk.rename(disk.with_name("away"))
    return lambda: away.rename(disk)


@pytest.mark.parametrize("part", [*PARTS, ".trash", ".trash/9", "models", "models/unet/version-1"])
def test_each_is_named_once_and_left_alone(store, part):
    store.add_experiment("9", "old").rename(store.root / ".trash" / "9")
    put(store.root / "models/unet/meta.yaml", "name: unet\n")
    put(store.root / "models/unet/version-1/meta.yaml", "name: unet\nversion: 1\nsource: x\n")
    assert repair_store(age(store.root)).ok
    mount = unmount(store, part)
    before = snapshot(store.root)
    assert [(found.kind, found.path) for found in check_store(store.root).damage] == [("dead_link", part)]
    assert not repair_store(store.root).ok and snapshot(store.root) == before
    mount()
    assert check_store(store.root).ok


def test_a_link_to_an_empty_mount_point(store, tmp_path):
    (tmp_path / "mnt").mkdir()
    (store.root / "9").symlink_to(tmp_path / "mnt")
    (store.root / "models").symlink_to(tmp_path / "mnt")  # An empty registry is sound,
    (store.experiment / "latest").symlink_to("a deleted run")  # and this is no disk.
    assert [(found.kind, found.path) for found in check_store(store.root).damage] == [("dead_link", "9")]


def test_a_migration_is_not_whole_until_the_disk_is_back(store, newest, tmp_path):
    mount, database = unmount(store, LIVER), newest.database(tmp_path / "runs.db")
    assert newest.read(store.root)["runs"] == {}  # MLflow passes over it in silence.
    result = CliRunner().invoke(main, ["mlflow", "migrate", str(store.root), "--to", str(database)])
    assert result.exit_code == 1 and f"was NOT copied: {LIVER}." in result.stdout
    assert f"it leads to {tmp_path}/disk/{LIVER}" in result.stdout
    mount()
    assert migrate_store(store.root, database).ok
    assert points_of(newest.read(database)) == store.points


def test_artifacts_on_such_a_disk_leave_a_migration_whole(store, newest, tmp_path):
    unmount(store, f"{LIVER}/{RUN}/artifacts")
    assert migrate_store(store.root, newest.database(tmp_path / "runs.db")).ok


def test_a_store_that_is_such_a_link(tmp_path, caplog):
    (link := tmp_path / "mlruns").symlink_to(tmp_path / "disk" / "mlruns")
    result = CliRunner().invoke(main, ["mlflow", "check", str(link)])
    assert result.exit_code == 2 and "Mount its disk" in result.stderr
    repair_and_log(link)
    assert f"a link to {tmp_path}/disk/mlruns, which is not there" in caplog.text
