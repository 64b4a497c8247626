import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def imported_before_forking():
    """Or each forked rank would pay for these."""
    import torch._dynamo  # noqa: F401

    import monai_ddp_ext.bundle.engines
    import monai_ddp_ext.bundle.overlay  # noqa: F401


@pytest.fixture
def zoo():
    if "MONAI_MODEL_ZOO" not in os.environ:
        pytest.skip("set MONAI_MODEL_ZOO to the `models` folder of a checkout of Project-MONAI/model-zoo")
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    return Path(os.environ["MONAI_MODEL_ZOO"]).absolute()
