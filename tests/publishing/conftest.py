import pytest

from tests.publishing.rounds import Lab


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)
