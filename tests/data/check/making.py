"""Small real files for the tests, and the command's report."""

import json
import locale
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from click.testing import CliRunner

from monai_ddp_ext.cli.cases import command

SHAPE = (12, 10, 8)
AFFINE = np.array([[0.8, 0, 0, -5], [0, 0.9, 0, 7], [0, 0, 2.5, 30], [0, 0, 0, 1]])


def image(seed, shape=SHAPE):
    return np.random.default_rng(seed).integers(-500, 500, shape).astype(np.int16)


def mask(*values, shape=SHAPE, dtype=np.uint8):
    array = np.zeros(shape, dtype)
    for row, value in enumerate(values):
        array[row, 2:5] = value
    return array


def save(path, array, affine=AFFINE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), path)
    return str(path)


def convert(source, target, compressed=False):
    sitk.WriteImage(sitk.ReadImage(str(source)), str(target), compressed)
    return str(target)


def save_series(source, folder):
    """A NIfTI file as a DICOM series, with file names that have no suffix."""
    volume, writer = sitk.ReadImage(str(source)), sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    folder.mkdir()
    before = locale.setlocale(locale.LC_ALL)
    direction = np.reshape(volume.GetDirection(), (3, 3))
    for index in range(volume.GetDepth()):
        piece = volume[:, :, index]
        tags = {
            "0008|0060": "CT",
            "0020|000d": "1.2.3",
            "0020|000e": "1.2.3.4",
            "0020|0013": str(index),
            "0020|0032": "\\".join(f"{x:.5f}" for x in volume.TransformIndexToPhysicalPoint((0, 0, index))),
            "0020|0037": "\\".join(f"{x:.5f}" for x in direction.T[:2].flat),
        }
        for tag, value in tags.items():
            piece.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"IM{index}"))
        writer.Execute(piece)
    locale.setlocale(locale.LC_ALL, before)  # GDCM's writer leaves it at "C", in which Python reads files as ASCII.
    return str(folder)


def make_cases(folder, count=5, images="images/case_{}.nii.gz", labels="labels/case_{}.nii.gz"):
    return [
        {"image": save(folder / images.format(n), image(n)), "label": save(folder / labels.format(n), mask(1, 2))}
        for n in range(count)
    ]


def truncate(path, share=0.8):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: int(len(content) * share)])


def found(findings):
    return [(finding.kind, finding.file) for finding in findings]


def check(*words):
    return CliRunner().invoke(command, ["check", *map(str, words)], catch_exceptions=False)


def report(*words):
    result = check(*words, "--json")
    content = json.loads(result.stdout)
    assert content["format"] == 1 and result.exit_code == (not content["ok"])
    return content


def named(*words):
    return [(finding["kind"], Path(finding["file"]).name) for finding in report(*words)["findings"]]
