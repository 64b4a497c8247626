"""The door for MONAI bundles. What the supervising process needs of it imports neither torch nor MONAI."""

from pathlib import Path

OVERLAY = Path(__file__).with_name("overlay.json")
