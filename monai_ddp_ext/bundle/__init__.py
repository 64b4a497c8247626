"""The MONAI bundle door."""
