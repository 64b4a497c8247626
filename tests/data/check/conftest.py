import pytest

from tests.data.check.making import make_cases


@pytest.fixture
def cases(tmp_path):
    return make_cases(tmp_path)
