import pytest

from tests.conftest import OLDER
from tests.tracking.stock import Stock
from tests.tracking.stores import Store


@pytest.fixture(scope="package")
def stocks(tmp_path_factory):
    names = ["newest", "older"] if OLDER.is_dir() else ["newest"]
    started = {name: Stock(name, tmp_path_factory.mktemp(name)) for name in names}
    yield started
    for one in started.values():
        one.close()


@pytest.fixture(params=["newest", "older"])
def stock(request, stocks):
    return stocks.get(request.param) or pytest.skip("the older stack is not installed; `make test` installs it")


@pytest.fixture
def newest(stocks):
    return stocks["newest"]


@pytest.fixture
def older(stocks):
    return stocks.get("older") or pytest.skip("the older stack is not installed; `make test` installs it")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "mlruns")
