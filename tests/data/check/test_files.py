"""Formats, damage and the cache."""

import gzip
import os
import random
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import LoadImage
from PIL import Image

from monai_ddp_ext.data.check import check_cases
from monai_ddp_ext.data.check.files import readers
from monai_ddp_ext.data.check.files.formats import NIFTI
from tests.data.check.making import (
    AFFINE,
    check,
    convert,
    found,
    image,
    make_cases,
    mask,
    named,
    report,
    save,
    save_series,
    truncate,
)


def without(monkeypatch, *modules):
    monkeypatch.setattr(readers, "find_spec", lambda name: None if name in modules else find_spec(name))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_each_format_matches_a_nifti_label_and_is_named_when_truncated(cases, tmp_path, ending, compressed):
    cases[0]["image"] = convert(cases[0]["image"], tmp_path / f"other{ending}", compressed)
    assert check_cases(cases) == []
    truncate(cases[0]["image"])
    (finding,) = check_cases(cases)
    assert found([finding]) == [("unreadable", cases[0]["image"])] and "ends early" in finding.message


@pytest.mark.filterwarnings("ignore:Failed to read")
@pytest.mark.parametrize("absent", [(), ("itk",)])
@pytest.mark.parametrize("damage", [0, 0.9, "gone"])
def test_a_dicom_series(cases, tmp_path, monkeypatch, absent, damage):
    without(monkeypatch, *absent)
    cases[0]["image"] = save_series(cases[0]["image"], tmp_path / "series")
    if not absent:  # MONAI 1.3's PydicomReader fails on it.
        (tmp_path / "series" / "notes.txt").write_text("no slice")
    assert check_cases(cases) == []
    piece = tmp_path / "series" / "IM3"
    piece.unlink() if damage == "gone" else truncate(piece, damage)
    kinds = {finding.kind for finding in check_cases(cases)}
    assert "shape" in kinds if damage == "gone" else kinds == {"unreadable"}


def test_nrrd_with_channels_and_detached_data(cases, tmp_path):
    import SimpleITK as sitk

    scalar = sitk.ReadImage(cases[0]["image"])
    sitk.WriteImage(sitk.Compose(scalar, scalar), str(tmp_path / "two.nrrd"))
    case = {"image": tmp_path / "two.nrrd", "label": convert(cases[0]["label"], tmp_path / "label.mhd")}
    assert check_cases([case]) == []
    (tmp_path / "label.raw").write_bytes(bytes(12 * 10 * 8))
    assert found(check_cases([case])) == [("empty_label", case["label"])]


@pytest.mark.parametrize("order", "<>")
def test_nifti_is_streamed_to_the_values_and_affine_that_monai_loads(tmp_path, order):
    header = nib.Nifti1Header(endianness=order)
    header.set_data_dtype(np.int16)
    nib.save(nib.Nifti1Image(image(0, (90, 80, 75)) / 7 + 900, AFFINE, header), path := str(tmp_path / "scaled.nii"))
    volume, loaded = readers.open_volume(path, NIFTI), LoadImage(image_only=True)(path)
    np.testing.assert_allclose(np.concatenate(list(volume.blocks)), loaded.numpy().ravel("F"), rtol=1e-6)
    np.testing.assert_allclose(volume.affine, loaded.affine)


def test_missing_empty_foreign_and_silently_altered_files(cases):
    paths = [Path(case["image"]) for case in cases]
    paths[0].unlink()
    paths[1].write_bytes(b"")
    paths[2].write_text("<html>Please sign in</html>")
    stored = bytearray(gzip.compress(gzip.decompress(paths[3].read_bytes()), 0))
    stored[1000] ^= 1
    paths[3].write_bytes(stored)
    findings = check_cases(cases)
    assert found(findings) == [("missing", str(paths[0])), *(("unreadable", str(path)) for path in paths[1:4])]
    assert "0 bytes" in findings[1].message and "damaged" in findings[3].message


def test_a_missing_reader_package_gives_its_install_line(tmp_path, monkeypatch):
    cases = make_cases(tmp_path, 2, "{}.nii", "labels/final/{}.nii")
    with monkeypatch.context() as patch:
        without(patch, "nibabel")
        assert check_cases(cases) == []
        assert named(tmp_path) == [("missing_package", "0.nii")]
        assert "pip install nibabel" in check(tmp_path).stdout
    assert named(tmp_path) == []


def test_pictures_arrays_slides_and_private_formats_give_no_false_finding(tmp_path, monkeypatch):
    rng, cases = np.random.default_rng(0), []
    for n in range(4):
        Image.fromarray(rng.integers(0, 255, (20 + n, 30, 3), np.uint8)).save(tmp_path / f"{n}.jpg")
        for ending in (".png", ".jpeg"):
            Image.fromarray(mask(255, 255, shape=(20 + n, 30))).save(tmp_path / f"{n}{ending}")
        np.save(tmp_path / f"{n}.npy", rng.random((3, 4 + n, 5)))
        np.save(tmp_path / f"{n}_points.npy", rng.random((n + 1, 2)) if n else np.array([{}]))
        for ending in (".svs", ".tiff", ".xml", ".own"):
            (tmp_path / f"{n}{ending}").write_text("unknown")
        cases.append(lambda one, two, n=n: {"image": tmp_path / f"{n}{one}", "label": tmp_path / f"{n}{two}"})
    for pair in [".jpg .png", ".jpg .jpeg", ".npy _points.npy", ".svs .xml", ".tiff .png", ".own .own"]:
        made = [case(*pair.split()) for case in cases]
        assert check_cases(made[:2], made[2:]) == [], pair

    Image.new("1", (8000, 8000)).save(tmp_path / "slide.png")
    for name in ("slide.png", "0.jpg", "0.npy"):
        truncate(tmp_path / name, 0.7)
    findings = check_cases([{"image": tmp_path / name} for name in ("slide.png", "0.jpg", "0.npy")])
    assert found(findings) == [("unreadable", str(tmp_path / name)) for name in ("0.jpg", "0.npy")]


def test_it_draws_no_random_number(cases):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = states()
    assert check_cases(cases) == [] and states() == before


@pytest.fixture
def studies(tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    make_cases(tmp_path / "studies", 3, "{}.nii", "labels/final/{}.nii")
    return tmp_path / "studies"


def test_a_second_run_reads_only_changed_files_and_needs_no_monai(studies):
    truncate(studies / "0.nii")
    before = sorted(studies.rglob("*"))
    first = report(studies)
    assert first["cached"] == 0 and report(studies) == first | {"cached": 6} and sorted(studies.rglob("*")) == before

    code = "import sys; sys.modules['monai'] = sys.modules['torch'] = None; from monai_ddp_ext.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "cases", "check", studies], capture_output=True, text=True)
    assert done.returncode == 1 and "6 unchanged" in done.stdout and not done.stderr

    label = studies / "labels" / "final" / "1.nii"
    stat = label.stat()
    save(label, mask())
    os.utime(label, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` leaves it
    after = report(studies)
    assert after["cached"] == 5 and after["findings"][-1]["kind"] == "empty_label"


def test_a_damaged_or_unwritable_cache_costs_only_speed(studies, tmp_path):
    first = report(studies)
    for file in (tmp_path / "cache" / "monai-ddp" / "cases").iterdir():
        file.write_bytes(file.read_bytes().replace(b'"nan": 0', b'"nan": 1'))
    assert report(studies) == first and report(studies)["cached"] == 6
    os.environ["XDG_CACHE_HOME"] = str(studies / "0.nii")
    assert report(studies) == report(studies) == first
