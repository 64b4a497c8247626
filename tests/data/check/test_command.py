"""`monai-ddp cases check` on each kind of data."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from monai_ddp_ext.cli import main
from monai_ddp_ext.data.check.findings import KINDS
from tests.data.check.making import check, convert, image, make_cases, mask, named, report, save, truncate

NNUNET = {
    "channel_names": {"0": "T1", "1": "T2"},
    "labels": {"background": 0, "liver": 1, "tumour": 2},
    "numTraining": 3,
    "file_ending": ".nii.gz",
}


def entries(*numbers, **more):
    return [{"image": f"./images/case_{n}.nii.gz", "label": f"labels/case_{n}.nii.gz"} | more for n in numbers]


def write(path, content, encoding="utf-8"):
    text = json.dumps(content, indent=1) if path.suffix.lower() == ".json" else yaml.safe_dump(content)
    path.write_text(text, encoding, newline="\r\n")
    return path


def test_a_studies_folder(tmp_path):
    studies = tmp_path / "my [red] studies"
    cases = make_cases(studies, 4, "case_{}.nii.gz", "labels/final/case_{}.nii.gz")
    convert(cases[0]["label"], studies / "labels/final/case_0.nrrd")
    os.remove(cases[0]["label"])
    save(studies / "new.NII.GZ", image(9))
    save(studies / "labels/original/case_1.nii.gz", mask(9))
    (studies / "._case_1.nii.gz").write_text("macOS")
    sound = check(studies)
    assert sound.exit_code == 0 and sound.stdout.endswith("No problems in 5 cases (9 files).\n")
    assert "1 image with no label" in sound.stdout and "ignores new.NII.GZ" in sound.stdout

    truncate(cases[1]["image"])
    shutil.copy(cases[2]["image"], cases[3]["image"])
    save(studies / "labels/final/Case_2.nii", mask(1))
    assert named(studies) == [
        ("missing", "Case_2.nii"),
        ("unreadable", "case_1.nii.gz"),
        ("duplicate", "case_3.nii.gz"),
    ]
    assert f"  {cases[1]['image']}\n      The file ends early" in check(studies).stdout
    assert named(studies, "--labels", "1").count(("unknown_label", "case_0.nrrd")) == 1
    assert report(studies, "--labels", "1-2, 7")["labels"] == [0, 1, 2, 7]


@pytest.mark.parametrize(("name", "encoding"), [("a.json", "utf-8"), ("A.JSON", "utf-8-sig"), ("a.yaml", "utf-16")])
def test_a_data_list(cases, tmp_path, name, encoding):
    content = {
        "labels": {0: "background", 1: "liver", 2: "tumour", "note": "draft"},
        "Training": entries(0, 1, fold=0) + entries(2, fold=1),
        "validation": entries(3),
        "test": ["images/case_0.nii.gz", "images/case_4.nii.gz"],
    }
    assert named(write(tmp_path / name, content, encoding)) == []
    save(cases[1]["label"], mask(3))
    content["Training"] += [*entries(0, fold=1), {"image": "images/case_4.nii.gz", "label": ""}, {"fold": 1}]
    content["testing"] = entries(2)
    assert named(write(tmp_path / name, content, encoding)) == [
        ("missing", "case_4.nii.gz"),
        ("missing", name),
        ("unknown_label", "case_1.nii.gz"),
        ("overlap", "case_0.nii.gz"),
        ("overlap", "case_2.nii.gz"),
    ]


def test_a_data_root_and_auto3dsegs_input(cases, tmp_path):
    (tmp_path / "work").mkdir()
    data_list = write(tmp_path / "work" / "list.json", {"training": entries(0, 1)})
    assert "--root" in report(data_list)["notes"][0]
    config = write(tmp_path / "work" / "input.yaml", {"modality": "CT", "datalist": "list.json", "dataroot": ".."})
    assert named(data_list, "--root", tmp_path) == named(config) == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [("images\\case_0.nii.gz", "backslashes"), ("Images/CASE_0.nii.gz", "case"), (" images/case_0.nii.gz ", "spaces")],
)
def test_a_path_that_monai_would_not_find_is_explained(cases, tmp_path, path, cause):
    (finding,) = report(write(tmp_path / "a.json", [{"image": path}]))["findings"]
    assert finding["other"] == cases[0]["image"] and cause in finding["problem"]


def test_a_decathlon_folder(tmp_path):
    cases = make_cases(tmp_path, 4, "imagesTr/liver_000{}.nii.gz", "labelsTr/liver_000{}.nii.gz")
    (tmp_path / "imagesTr" / "._liver_0001.nii.gz").write_text("macOS")
    assert report(tmp_path)["cases"] == 4 and named(tmp_path) == []
    listed = [{key: "./" + os.path.relpath(path, tmp_path) for key, path in case.items()} for case in cases[:2]]
    write(tmp_path / "dataset.json", {"modality": {"0": "CT"}, "numTraining": 4, "training": listed})
    assert report(tmp_path)["cases"] == 4 and named(tmp_path) == []
    for path in (cases[0]["label"], cases[2]["label"], cases[3]["image"]):
        os.remove(path)
    missing = [("missing", f"liver_000{n}.nii.gz") for n in (2, 3, 0)]
    assert named(tmp_path) == [*missing, ("description", "dataset.json")]


@pytest.fixture
def nnunet(tmp_path):
    make_cases(tmp_path, 3, "imagesTr/c_{}_0000.nii.gz", "labelsTr/c_{}.nii.gz")
    for n in range(3):
        save(tmp_path / f"imagesTr/c_{n}_0001.nii.gz", image(10 + n))
    assert named(tmp_path) == []
    write(tmp_path / "dataset.json", NNUNET)
    return tmp_path


def test_nnunets_channels(nnunet):
    assert named(nnunet) == [] and report(nnunet)["cases"] == 3
    (nnunet / "imagesTr/c_0_0000.nii.gz").unlink()
    (nnunet / "imagesTr/c_1_0001.nii.gz").unlink()
    assert named(nnunet) == [("missing", "c_0_0000.nii.gz"), ("channels", "c_1_0000.nii.gz")]


def test_nnunets_own_list_of_cases(nnunet):
    images = ["imagesTr/c_0_0000.nii.gz", "imagesTr/gone.nii.gz"]
    dataset = {"c_0": {"images": images, "label": "labelsTr/c_0.nii.gz"}}
    write(nnunet / "dataset.json", NNUNET | {"numTraining": 1, "dataset": dataset})
    assert named(nnunet) == named(nnunet / "dataset.json") == [("missing", "gone.nii.gz")]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"numTraining": 5}, "is 5, but the folder holds 3"),
        ({"channel_names": None}, 'lacks "channel_names"'),
        ({"file_ending": ".nrrd"}, "does not see"),
        ({"labels": {"background": 0, "a": 1, "b": 2, "c": 4}}, "no gap"),
        ({"labels": {"0": "background", "1": "a", "2": "b"}}, "names to numbers"),
        ({"labels": {"background": 0, "ignore": 1, "b": 2}}, "highest"),
        ({"labels": {"background": 0, "whole": [1, 2], "core": 2}}, "regions_class_order"),
    ],
)
def test_errors_in_nnunets_description(nnunet, change, words):
    write(nnunet / "dataset.json", {key: value for key, value in (NNUNET | change).items() if value})
    (finding,) = report(nnunet)["findings"]
    assert finding["kind"] == "description" and words in finding["problem"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gone"], "does not exist"),
        (["empty"], "holds no cases"),
        (["empty", "--root", "."], "--root is for a data list"),
        (["empty", "--labels", "liver"], "no whole number"),
        (["notes.txt"], "not a data list"),
        (["torn.json"], "line 1"),
        (["other.json"], "lists no cases"),
        (["input.yaml"], 'names "gone.json"'),
    ],
)
def test_a_bad_call(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    files = {"notes.txt": "", "torn.json": '{"training": [', "other.json": "3", "input.yaml": "datalist: gone.json"}
    for name, text in files.items():
        Path(name).write_text(text)
    result = CliRunner().invoke(main, ["cases", "check", *words], catch_exceptions=False)
    assert result.exit_code == 2 and message in result.output


def test_the_manual_lists_every_kind():
    manual = (Path(__file__).parents[3] / "docs" / "cases-check.md").read_text(encoding="utf-8")
    assert [kind for kind in KINDS if f"`{kind}`" not in manual] == []
