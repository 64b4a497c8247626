"""Everyday failures get one verdict: from a whole log, from a pasted line, and in a supervised job."""

import json
import subprocess
import sys
import traceback

import pytest

from monai_ddp_ext.diagnose import monai_names, monai_removals
from monai_ddp_ext.diagnose.job.records import Raised, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import from_error
from monai_ddp_ext.launch.worker.stack_reporter import describe
from tests.diagnose import make_logs
from tests.diagnose.everyday_expected import EXPECTED
from tests.diagnose.test_explain import FORMS, explained

STORED = make_logs.stored_everyday()
# Their error's line alone does not show where it was raised.
NEED_FRAMES = {"damaged array", "label of another size", "own function", "argument", "missing argument", "expression"}
NEED_FRAMES |= {name for name, (cause, _) in EXPECTED.items() if cause == "exception"}
PASTED = (
    *("{}", '"{}', '"{}"', "'{}", "\u201c{}\u201d", "`{}`", "```{}```", "**{}**", "### {}", "> - {}", "1. {}"),
    *("<pre><code>{}</code></pre>", "I get this: {}", 'It\'s failing with "{}", any idea?', "[rank1]: {}"),
)


def test_both_stacks_have_a_log_of_every_fault():
    releases = {release for release, _ in STORED}
    assert len(releases) == 2
    assert set(STORED) == {(release, name) for release in releases for name in EXPECTED}


@pytest.mark.parametrize(
    "form", [form if form == "as printed" else pytest.param(form, marks=pytest.mark.extended) for form in FORMS]
)
def test_whole_logs(form):
    found = {key: explained(FORMS[form](log)) for key, log in STORED.items()}
    wrong = {
        (release, name): (each.cause, each.remedy)
        for (release, name), each in found.items()
        if each.cause != EXPECTED[name][0] or EXPECTED[name][1] not in each.remedy
    }
    assert not wrong


def error_lines():
    lines = {name: explained(log).evidence for (_, name), log in STORED.items() if name not in NEED_FRAMES}
    return [(line, EXPECTED[name][0]) for name, line in lines.items()]


def test_one_pasted_line():
    pastes = [(form.format(line), cause) for line, cause in error_lines() for form in PASTED]
    pastes += [(f"**{line.replace(': ', '**: ', 1)}", cause) for line, cause in error_lines()]
    assert not [paste for paste, cause in pastes if explained(paste).cause != cause]


def test_a_message_without_its_type():
    bare = [(line.partition(": ")[2], cause) for line, cause in error_lines() if not line.startswith("KeyError")]
    assert not [message for message, cause in bare if explained(message).cause != cause]


def test_the_same_words_in_a_warning_or_in_source_are_no_failure():
    forms = ("train.py:3: UserWarning: {}", "WARNING:root:{}", '    if "{}" in str(error):', '    raise Oops("{}")')
    logs = [form.format(line) for line, _ in error_lines() for form in forms]
    assert not [log for log in logs if explained(log).cause != "unknown"]


@pytest.mark.parametrize(
    ("log", "cause", "words"),
    [
        ("RuntimeError: applying transform <monai.transforms.spatial.dictionary.Spacingd object at 0x7f>",
         "transform_failed", "Spacingd failed"),
        ("RuntimeError: applying transform <monai.transforms.compose.Compose object at 0x7f>",
         "transform_failed", "higher up"),
        ("RuntimeError: applying transform <monai.transforms.io.dictionary.LoadImaged object at 0x7f>",
         "bad_case", "cannot be read"),
        ("TypeError: __init__() got an unexpected keyword argument 'dimensions'", "version_mismatch", "spatial_dims"),
        ("TypeError: plot() got an unexpected keyword argument 'dimensions'", "exception", "Fix the error"),
        ("TypeError: UNet.__init__() got an unexpected keyword argument 'stride'", "version_mismatch", "'strides'"),
        ("ImportError: cannot import name 'Spacingdd' from 'monai.transforms'", "version_mismatch", "'Spacingd'"),
        ("ImportError: cannot import name 'helper' from 'utils'", "exception", "Fix the error"),
        ("ModuleNotFoundError: No module named 'ignite.engine'", "version_mismatch", "no such module"),
        ("RuntimeError: itkNiftiImageIO.cxx:1980:\nITK ERROR: ITK only supports orthonormal direction cosines.",
         "bad_case", "cannot be read"),
        ("KeyError: 'module.patch_embed.proj.weight'", "checkpoint_mismatch", "keys()"),
        ("ModuleNotFoundError: No module named 'monai.data'; 'monai' is not a package", "missing_package", "monai.py"),
        ("ModuleNotFoundError: No module named 'skimage'", "missing_package", "pip install scikit-image"),
    ],
)  # fmt: skip
def test_lines_from_other_releases_and_cut_logs(log, cause, words):
    found = explained(log)
    assert found.cause == cause
    assert words in found.remedy


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("FileNotFoundError: No such file or no access: 'C:/my data/a.nii.gz'", "C:/my data/a.nii.gz"),
        (r"FileNotFoundError: [Errno 2] No such file or directory: 'D:\\ct\\b.nrrd'", r"D:\ct\b.nrrd"),
        (
            "OSError: Expected 99 bytes, got 9 bytes from /data/ct 7.nii\n - could the file be damaged?",
            "/data/ct 7.nii",
        ),
        ("RuntimeError: Could not create IO object for reading file /data/c.mha", "/data/c.mha"),
    ],
)
def test_the_case_is_named(line, file):
    assert (explained(line).cause, explained(line).case) == ("bad_case", file)


def test_the_file_that_monai_logs_as_a_transforms_input_is_named():
    logged = "=== Transform input info -- LoadImaged ===\nimage statistics:\nValue: /data/cut.nii.gz\n"
    cut = next(log for (_, name), log in STORED.items() if name == "cut file")
    assert explained(logged + cut).case == "/data/cut.nii.gz"


def test_a_supervised_job_says_the_same_as_explain(tmp_path, monkeypatch):
    from tests.diagnose import everyday

    monkeypatch.chdir(tmp_path)
    assert set(everyday.FAULTS) == set(EXPECTED)
    for name, (cause, words) in EXPECTED.items():
        error = everyday.raised_by(name)
        verdict = from_error(Raised.from_dict(describe(error)), WorkerRecord(0))
        found = explained("".join(traceback.format_exception(error)))
        assert (verdict.cause, verdict.transient) == (cause, False), name
        assert words in verdict.remedy, name
        assert (verdict.cause, verdict.remedy, verdict.case) == (found.cause, found.remedy, found.case), name


def test_the_prefix_is_found_among_the_keys_of_a_large_network():
    import torch

    network = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(600)))
    with pytest.raises(RuntimeError) as raised:
        network.load_state_dict(torch.nn.DataParallel(network).state_dict())
    assert "starts with 'module.'" in from_error(Raised.from_dict(describe(raised.value)), WorkerRecord(0)).remedy
    assert "starts with 'module.'" in explained(str(raised.value).splitlines()[-1]).remedy


def test_removed_names_are_gone_and_their_replacements_exist():
    assert not [name for name in monai_removals.NAMES if monai_names.module_of(name)]
    for name in ("AddChannel", "SplitChanneld", "LoadNiftiD", "TileOnGrid", "compute_meandice", "IgniteMetric"):
        assert monai_names.module_of(monai_removals.NAMES[name].replacement.partition("(")[0])


@pytest.mark.extended
def test_a_spawned_loader_without_a_main_guard(tmp_path):
    loader = "torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context='spawn')"
    (tmp_path / "job.py").write_text(f"import torch\nlist({loader})\n")
    subprocess.run([sys.executable, "-m", "monai_ddp_ext", "run", "--state-dir=state", "job.py"], cwd=tmp_path)
    report = json.loads((tmp_path / "state" / "report.json").read_text())
    assert (report["cause"], len(report["attempts"])) == ("missing_main_guard", 1)
