"""The integration for MONAI bundles. The parts that the supervising process uses import neither torch nor MONAI."""

from pathlib import Path

OVERLAY = Path(__file__).with_name("overlay.json")
