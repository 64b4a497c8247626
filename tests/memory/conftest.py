import pytest

from monai_ddp_ext import notices
from monai_ddp_ext.memory.remedies import Remedies, Spec
from monai_ddp_ext.memory.worker import current


@pytest.fixture
def use(monkeypatch):
    """Gives this process remedies, as a supervisor gives them to its worker."""
    monkeypatch.setattr(current, "changes", {})
    monkeypatch.setattr(notices, "tags", {})
    return lambda model=None, **remedies: monkeypatch.setattr(current, "spec", Spec(Remedies(**remedies), model))
