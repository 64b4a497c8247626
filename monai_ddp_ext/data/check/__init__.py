"""Checking a dataset's files before they are trained on.

`sources` finds the cases, `files` reads each file once into a summary, and `rules` compare the summaries. It runs
inside workers and servers, so it uses threads only, and MONAI is imported only when a file has to be read.
"""

from monai_ddp_ext.data.check.check import check_cases
from monai_ddp_ext.data.check.findings import CaseFinding
from monai_ddp_ext.data.check.warning import warn_of_cases

__all__ = ["CaseFinding", "check_cases", "warn_of_cases"]
