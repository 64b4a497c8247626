"""Find the damage in a file store."""

from collections import deque

from monai_ddp_ext.tracking.filestore.findings import StoreReport
from monai_ddp_ext.tracking.filestore.layout import Location, find_store
from monai_ddp_ext.tracking.filestore.progress import Progress
from monai_ddp_ext.tracking.filestore.scan import Scanner
from monai_ddp_ext.tracking.filestore.walk import walk


def check_store(store: Location, *, progress: Progress | None = None) -> StoreReport:
    """Read all of the file store at a path or `file:` URI, and write nothing. The report is `ok` if it is sound.

    Args:
        store: the path or `file:` URI of an `mlruns` folder.
        progress: called often, with a phrase such as "run 12 of 40, 600,000 points".

    Raises:
        UsageError: `store` is not a file store.

    Example::

        for finding in check_store("mlruns").damage:
            print(finding.path, finding.line, finding.problem)
    """
    report = StoreReport(find_store(store))
    read_all(Scanner(report, progress))
    return report


def read_all(scanner: Scanner) -> None:
    for record in walk(scanner):
        for key in record.metrics:
            deque(scanner.points(record, key), maxlen=0)
