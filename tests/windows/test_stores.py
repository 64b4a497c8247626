from pathlib import Path


def test_the_store_commands(windows, tmp_path):
    """pytest runs inside Windows' Python, since starting that once for each case would take minutes."""
    arguments = ["-q", "-p", "no:cacheprovider", "--noconftest", "--basetemp", tmp_path / "temp"]
    code, output = windows.run("-m", "pytest", *arguments, Path(__file__).with_name("on_windows.py"), folder=tmp_path)
    assert code == 0 and " passed" in output, output
