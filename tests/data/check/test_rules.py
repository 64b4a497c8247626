"""Each kind of finding names its file, and what is sound stays quiet."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from monai_ddp_ext.data.cases import as_case
from monai_ddp_ext.data.check import check_cases
from tests.data.check.making import AFFINE, SHAPE, convert, found, image, mask, save


def shifted(millimetres):
    affine = AFFINE.copy()
    affine[0, 3] += millimetres
    return affine


TILT = np.array([[np.cos(0.1), -np.sin(0.1), 0, 0], [np.sin(0.1), np.cos(0.1), 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
BAD_LABELS = [
    ("shape", mask(1, shape=(12, 10, 7)), AFFINE, "12 x 10 x 7 voxels, but its image case_1.nii.gz is 12 x 10 x 8"),
    ("spacing", mask(1), AFFINE @ np.diag([1, 1, 2, 1]), "0.8 x 0.9 x 5 mm"),
    ("orientation", mask(1), AFFINE @ np.diag([-1, -1, 1, 1]), "orientation LPS, but its image case_1.nii.gz has RAS"),
    ("orientation", mask(1), TILT @ AFFINE, "5.7 degrees"),
    ("origin", mask(1), shifted(3), "3 mm away"),
    ("channels", mask(1, shape=(*SHAPE, 2)), AFFINE, "2 channels"),
    ("fractional_label", mask(1, 0.5, dtype=np.float32), AFFINE, "0.5"),
    ("non_finite", mask(1, np.nan, dtype=np.float32), AFFINE, "24 voxels are NaN"),
    ("empty_label", mask(), AFFINE, "nothing is marked"),
    ("unknown_label", mask(1, 2, 7), AFFINE, "value 7, while the other cases use 0, 1 and 2"),
    ("unknown_label", mask(1, -1, dtype=np.int16), AFFINE, "value -1"),
    ("unknown_label", image(9), AFFINE, "different values"),
]


@pytest.mark.parametrize(("kind", "array", "affine", "words"), BAD_LABELS)
def test_a_bad_label_is_named_with_figures(cases, kind, array, affine, words):
    assert check_cases(cases) == []
    save(cases[1]["label"], array, affine)
    findings = check_cases(cases[:3], cases[3:])
    assert found(findings) == [(kind, cases[1]["label"])] and words in findings[0].message
    assert check_cases(map(as_case, cases)) == findings


def test_rounded_headers_whole_floats_and_a_channel_axis_are_sound(cases):
    save(cases[0]["label"], mask(1, 2, dtype=np.float64), shifted(1e-3) * [1.00001, 1, 1, 1])
    save(cases[1]["image"], image(1)[..., None])
    assert check_cases(cases) == []


def test_infinite_voxels(cases):
    array = image(0).astype(np.float32)
    array[1, 1, 1], array[2, 2, :2] = np.nan, -np.inf
    save(cases[0]["image"], array)
    (finding,) = check_cases(cases)
    assert finding.kind == "non_finite" and "1 voxel is NaN (not a number) and 2 voxels are infinite" in finding.message


@pytest.mark.parametrize(
    ("values", "odd"),
    [
        ([(1, 2), (1,), (1, 2, 3), (2,), (1, 2, 3, 4)], []),
        ([(1,), (2,), (3,), (1,), (5,)], [4]),
        ([(2, 41), (2, 41), (2, 17, 41), (2, 41), (41,)], []),
        ([(255,), (255,), (1,), (255,), (255,)], [2]),
        ([(1,), (1,), (255,)], [2]),
        ([(1,), (4,)], []),
    ],
)
def test_without_known_values_only_one_that_stands_out_is_named(cases, values, odd):
    for case, each in zip(cases, values, strict=False):
        save(case["label"], mask(*each))
    assert found(check_cases(cases[: len(values)])) == [("unknown_label", cases[n]["label"]) for n in odd]


@pytest.mark.parametrize(
    "labels", [[1, 2], range(3), {"a": 1, "b": 2}, {"0": "none", "1": "a", "2": "b"}, {"a": [1, 2]}]
)
def test_known_values_hold_for_the_label_and_not_for_a_mask_beside_it(cases, tmp_path, labels):
    save(cases[2]["label"], mask(1, 2, 3))
    cases = [{"mask": save(tmp_path / "brain.nii", mask(255))} | case for case in cases]
    assert found(check_cases(cases, labels=labels)) == [("unknown_label", cases[2]["label"])]


def test_dimensions_and_channels(cases):
    save(cases[0]["image"], image(0, (12, 10, 1)))
    save(cases[0]["label"], mask(1, shape=(12, 10)))
    save(cases[1]["image"], image(1, (*SHAPE, 3)))
    assert found(check_cases(cases)) == [("dimensions", cases[0]["image"]), ("channels", cases[1]["image"])]


def test_modalities_are_named_whenever_monai_cannot_stack_them(cases, tmp_path):
    from monai.transforms import LoadImage

    seconds = [save(tmp_path / f"t2_{n}.nii", image(10 + n), shifted(by)) for n, by in enumerate([0, 5, 1e-3, 0, 0])]
    stacked = [{"image": [case["image"], t2], "seg": case["label"]} for case, t2 in zip(cases, seconds, strict=True)]
    assert found(check_cases(stacked)) == [("modalities", seconds[1]), ("modalities", seconds[2])]
    with pytest.raises(RuntimeError, match="affine"):
        LoadImage()(stacked[2]["image"])
    apart = [{"t1": case["image"], "t2": t2} for case, t2 in zip(cases, seconds, strict=True)]
    assert found(check_cases(apart)) == [("modalities", seconds[1])]


def test_registration_to_one_atlas_is_sound(cases, tmp_path):
    atlas = {
        "fixed_image": save(tmp_path / "atlas.nii", image(99, (9, 9, 9))),
        "fixed_label": save(tmp_path / "atlas_label.nii", mask(1, shape=(9, 9, 9))),
    }
    pairs = [atlas | {"moving_image": case["image"], "moving_label": case["label"]} for case in cases]
    assert check_cases(pairs[:3], pairs[3:]) == []
    assert check_cases([{"source": case["image"], "target_image": atlas["fixed_image"]} for case in cases]) == []


def test_one_image_on_both_sides_under_any_name_or_format(cases, tmp_path):
    cases[3]["image"] = convert(cases[0]["image"], tmp_path / "copy.nrrd")
    findings = check_cases(cases[:3], [*cases[3:], cases[1]])
    assert found(findings) == [("overlap", cases[3]["image"]), ("overlap", cases[1]["image"])]
    assert findings[0].other == cases[0]["image"]
    assert check_cases(cases + cases) == []  # oversampling


def test_one_image_in_two_folds(cases):
    shutil.copy(cases[0]["image"], cases[1]["image"])
    folds = [case | {"fold": fold} for case, fold in zip(cases, [0, "0", 1, 1, 2], strict=True)]
    assert check_cases(folds) == []
    folds[1]["fold"] = 2
    (finding,) = check_cases(map(as_case, folds))
    assert finding.kind == "overlap" and "fold 2" in finding.message and "fold 0" in finding.message


def test_large_images_with_an_empty_border_are_told_apart(tmp_path):
    arrays = [np.pad(image(n, (4, 4, 4)), 62) for n in (0, 1, 0)]
    one, other, copy = ({"image": save(tmp_path / f"{n}.nii", array)} for n, array in enumerate(arrays))
    assert found(check_cases([one], [other, copy])) == [("overlap", copy["image"])]


def test_values_that_are_no_files_are_ignored(cases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("benign").mkdir()
    extras = {"name": "original.nii.gz", "text": "Grade I/II, see\0 report", "meta": {"a": "b.png"}, "box": np.ones(4)}
    extras |= {"output": "./benign", "label_file": "exported.nii.gz"}
    classes = ["benign", "malignant", 3, None, "T1/T2"]
    entries = [
        {"image": Path(case["image"]), "label": label} | extras for case, label in zip(cases, classes, strict=True)
    ]
    entries.append({"image": "https://example.invalid/a.nii.gz"})
    assert check_cases(entries) == check_cases(map(as_case, entries)) == []
    assert check_cases([np.ones(3), 4, None, {"image": np.ones(3)}]) == []
