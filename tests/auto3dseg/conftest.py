import pytest

from tests.auto3dseg.helping import analysed


@pytest.fixture(scope="session")
def analysis(tmp_path_factory):
    return analysed(tmp_path_factory.mktemp("analysis"), count=9, edge=16)


@pytest.fixture(autouse=True)
def on_cpu_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
