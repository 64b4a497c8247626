"""What a user is told when a private name cannot be reached."""

import pytest

from monai_ddp_ext.compat.private import PrivateNames
from monai_ddp_ext.errors import UsageError


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import not_installed.part", "imports not_installed, which is not installed"),
        ("import skinny_store.moved", r"has no skinny_store\._tables.*pip install 'mlflow=="),
    ],
)
def test_a_package_that_is_not_installed_is_told_from_a_changed_library(tmp_path, monkeypatch, source, message):
    (tmp_path / "skinny_store.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=message):
        PrivateNames("mlflow", "Creating a database", "skinny_store:_tables").require()
