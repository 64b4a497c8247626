"""Cases whose dimensions or channels are unlike the others'."""

from collections import Counter
from collections.abc import Iterator

from monai_ddp_ext.data.check.cohort import Cohort, is_image_key
from monai_ddp_ext.data.check.files.formats import suffix
from monai_ddp_ext.data.check.files.summary import FileSummary, Summaries
from monai_ddp_ext.data.check.findings import CaseFinding
from monai_ddp_ext.data.check.rules.grids import times
from monai_ddp_ext.tracking.filestore.findings import counted


def find(cohort: Cohort, summaries: Summaries) -> Iterator[CaseFinding]:
    by_key: dict[tuple[str, bool], list[tuple[str, list[FileSummary]]]] = {}
    for case in cohort.cases:
        for is_label, files in enumerate((case.images, case.labels)):
            for key, paths in files.items():
                read = [summaries[path, bool(is_label)] for path in paths]
                if all(each.shape for each in read) and not (len(paths) > 1 and suffix(paths[0]) == ".dcm"):
                    by_key.setdefault((key, bool(is_label)), []).append((paths[0], read))
    for (key, is_label), cases in by_key.items():
        if not is_label:  # A label is compared with its image.
            yield from _dimensions([(path, read[0].shape) for path, read in cases])
        channels = [(path, sum(each.channels for each in read)) for path, read in cases]
        yield from _channels(channels, is_label, cohort.channels if is_image_key(key) else None)


def _dimensions(cases: list[tuple[str, list[int]]]) -> Iterator[CaseFinding]:
    usual, count = Counter(len(shape) for _, shape in cases).most_common(1)[0]
    for path, shape in cases:
        if len(shape) != usual:
            problem = f"the image is {len(shape)}D ({times(shape)}), unlike the {usual}D of {_others(count)}"
            yield CaseFinding("dimensions", path, problem, "Export the right series, or leave the case out")


def _channels(cases: list[tuple[str, int]], is_label: bool, stated: int | None) -> Iterator[CaseFinding]:
    usual, count = Counter(channels for _, channels in cases).most_common(1)[0]
    if not stated and 2 * count < len(cases):
        return  # No number is usual, as with the frames of a time series.
    expected = f"but the dataset's description names {stated}" if stated else f"unlike the {usual} of {_others(count)}"
    for path, channels in cases:
        if channels != (stated or usual):
            if is_label:
                problem = f"the label has {counted(channels, 'channel')}, {expected}"
                yield CaseFinding("channels", path, problem, "Export it in the same way as the others")
            else:
                problem = (
                    f"the case has {counted(channels, 'channel')} (modalities, time points or colours), {expected}"
                )
                yield CaseFinding("channels", path, problem, "Give every case the same channels, in the same order")


def _others(count: int) -> str:
    return counted(count, "other case")
