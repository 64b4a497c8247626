"""The handler on real PostgreSQL, which unlike SQLite refuses a NUL and holds each column to its width."""

import tempfile

import pytest
from ignite.engine import Events

from monai_ddp_ext.tracking.writer import set_aside
from monai_ddp_ext.tracking.writer.spool import Batch, Header, Point, Spool, find_spools, user_home
from monai_ddp_ext.tracking.writer.upload import Delivery
from tests.handlers.postgres import PASSWORD, Postgres, why_no_postgres
from tests.handlers.test_mlflow import counted, counting, own_folders, points, runs, warnings_of  # noqa: F401
from tests.handlers.test_mlflow_server import Server
from tests.handlers.test_mlflow_undeliverable import kept, left_behind, run_stock, train_with_validation
from tests.waiting import wait_until

pytestmark = [pytest.mark.extended, pytest.mark.skipif(bool(why_no_postgres()), reason=why_no_postgres() or "")]


@pytest.fixture(scope="module")
def postgres():
    with tempfile.TemporaryDirectory() as folder:  # Its user cannot enter pytest's.
        server = Postgres(folder)
        try:
            server.start()
            runs(server.uri)  # creates the schema
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="module", params=["direct", "behind mlflow server"])
def store(request, postgres, tmp_path_factory):
    if request.param == "direct":
        yield postgres.uri
        return
    server = Server(tmp_path_factory.mktemp("server"), postgres.uri)
    try:
        server.start()
        yield server.uri
    finally:
        server.kill()


@pytest.fixture
def experiment(tmp_path):
    return tmp_path.name


def test_a_nul_in_a_parameter(store, experiment, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    params = {"scanner": "SIEMENS\0", "backbone": "unet"}  # as DICOM pads a value
    with pytest.raises(Exception, match=r"NUL|500"):
        run_stock(store, experiment_name=f"stock {experiment}", experiment_param=params)
    train_with_validation(store, {"experiment_name": experiment}, experiment_name=experiment, experiment_param=params)
    (run,) = runs(store, experiment)
    assert (points(store, run), run.info.status, run.data.params["backbone"]) == (counted(6), "FINISHED", "unet")
    assert run.data.tags[set_aside.TAG] == "parameter 'scanner'"
    assert [item["params"] for item in kept(tmp_path)] == [{"scanner": "SIEMENS\0"}]
    assert not any(PASSWORD in file.read_text() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize("argument", ["run_name", "experiment_name"])
def test_an_overlong_name(store, experiment, tmp_path, argument):
    name = experiment.ljust(300, "x")
    with pytest.raises(Exception, match="too long"):
        run_stock(store, **{"experiment_name": f"stock {experiment}", argument: name})
    counting(store, **{"experiment_name": experiment, argument: name})[0].run(range(3))
    (run,) = runs(store, set_aside.shortened(name, 250) if argument == "experiment_name" else experiment)
    assert (points(store, run), run.info.status) == (counted(3), "FINISHED")
    assert [list(item["tags"].values()) for item in kept(tmp_path)] == [[name]]


def test_an_outage_costs_one_warning_and_sets_nothing_aside(postgres, experiment, tmp_path, caplog):
    engine, handler = counting(postgres.uri, experiment_name=experiment)

    @engine.on(Events.ITERATION_COMPLETED(once=3))
    def _():
        handler._shared.begin().flush()
        postgres.stop()
        handler._log_params({"during": "the outage"})

    @engine.on(Events.ITERATION_COMPLETED(once=6))
    def _():
        wait_until(lambda: warnings_of(caplog))
        postgres.start()

    engine.run(range(9))
    (run,) = runs(postgres.uri, experiment)
    assert (points(postgres.uri, run), run.info.status) == (counted(9), "FINISHED")
    assert (run.data.params["during"], kept(tmp_path), len(warnings_of(caplog))) == ("the outage", [], 1)
    assert PASSWORD not in caplog.text


def test_a_database_that_is_read_only_for_a_while_sets_nothing_aside(postgres, experiment, tmp_path):
    def set_read_only(switch):
        postgres.execute(
            f"ALTER SYSTEM SET default_transaction_read_only = {switch}", "SELECT pg_reload_conf()"
        ).close()

    spool = Spool(Header(postgres.uri, experiment, "run", experiment, 1), [tmp_path])
    delivery = Delivery(spool)
    delivery.deliver()
    set_read_only("on")  # as a standby is, or a managed database whose disk is full
    try:
        wait_until(lambda: postgres.execute("SELECT 1").get_parameter_status("default_transaction_read_only") != "off")
        spool.add(Batch(params={"backbone": "unet"}))
        delivery.deliver()
        assert spool.held.params == {"backbone": "unet"}
        spool.add(Batch([Point("Loss", 1.0, 1, 1)]))
        with pytest.raises(Exception, match="read-only"):
            delivery.deliver()
    finally:
        set_read_only("off")
    wait_until(lambda: postgres.execute("SELECT 1").get_parameter_status("default_transaction_read_only") != "on")
    spool.update(status="FINISHED")
    assert delivery.deliver()
    (run,) = runs(postgres.uri, experiment)
    assert (points(postgres.uri, run), run.data.params, kept(tmp_path)) == (counted(1), {"backbone": "unet"}, [])


def test_what_waited_behind_a_wrong_password_arrives_with_the_right_one(postgres, experiment):
    left_behind(user_home(), postgres.uri.replace(PASSWORD, "wrong"), "earlier", experiment)
    counting(postgres.uri, experiment_name=experiment)[0].run(range(2))
    assert [points(postgres.uri, run) for run in runs(postgres.uri, experiment)] == [counted(1), counted(2)]
    assert find_spools([user_home()]) == []
