"""What `monai-ddp bundle run` decides before it starts a worker."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from monai.bundle import ConfigParser

from monai_ddp_ext.bundle import OVERLAY
from monai_ddp_ext.bundle.arguments import Arguments
from monai_ddp_ext.bundle.config import read_config
from monai_ddp_ext.bundle.training import BundleTraining
from monai_ddp_ext.cli import main
from monai_ddp_ext.lock import locked
from tests.bundle.toy import flat, multi_gpu, nested, write


def plan(*words):
    return BundleTraining.plan(Arguments.from_words(words), {})


def test_the_merge_is_monais(tmp_path):
    (tmp_path / "other.yaml").write_text(yaml.safe_dump({"net": {"size": [1, 2]}}))
    first = {
        "a": {"b": [1, {"c": 2}], "copy": "%#b"},
        "list": [1],
        "dict": {"x": 1},
        "far": f"%{tmp_path}/other.yaml#net",
    }
    second = {"a#b#1#c": 3, "a::new": 4, "+list": [2], "+dict": {"y": 2}, "+fresh": [5], "near": "%a#b#0"}
    files, overrides = write(tmp_path, first, second), {"dict#x": None, "more": {"z": 1}}
    parser = ConfigParser(ConfigParser.load_config_files(files))
    parser.update(overrides)
    parser.resolve_macro_and_relative_ids()
    assert read_config(files, overrides) == parser.get()


@pytest.mark.parametrize("spelling", ["['{}','{}']", '["{}", "{}"]', "[{},{}]", "{},{}", " {}, {} ", "{};{}"])
def test_config_files_as_people_type_them(tmp_path, spelling):
    files = write(tmp_path / "my bundle é", nested(tmp_path), multi_gpu())
    assert plan("--config_file", spelling.format(*files)).arguments.files == files


def test_arguments_are_read_as_monai_reads_them(tmp_path):
    (file,) = write(tmp_path, nested(tmp_path) | {"other": ["$@train#trainer.run()"]})
    (tmp_path / "args.yaml").write_text(yaml.safe_dump({"config_file": [file, str(OVERLAY)], "epochs": 9, "lr": 1}))
    words = ["other", "--args-file", str(tmp_path / "args.yaml"), "--lr=1e-3", "--train#dataloader#batch_size", "4"]
    training = plan(*words, "--unused", "--device", "None", "--tracking", " MLflow", "--ddp_ext#mode", "Find-Unused")
    assert training.arguments == Arguments(
        [file],
        {"run_id": "other", "tracking": "mlflow"},
        {"epochs": 9, "lr": 0.001, "train#dataloader#batch_size": 4, "unused": True},
    )
    assert training.options.mode == "find_unused"


def test_an_older_bundles_training_section_is_found(tmp_path):
    config = flat(nested(tmp_path))
    config["training"] = config.pop("run")
    assert plan("--config_file", *write(tmp_path, config)).arguments.workflow["run_id"] == "training"


@pytest.mark.parametrize(
    ("overrides", "folder"),
    [
        ({}, "eval/ddp_ext"),
        ({"output_dir": "$os.path.join(@bundle_root, 'a', 'b')"}, "a/b/ddp_ext"),
        ({"output_dir": "$datetime.datetime.now().strftime('out_%H%M%S')"}, "eval/ddp_ext"),
        ({"ddp_ext#state_dir": "$@bundle_root + '/state'"}, "state"),
    ],
)
def test_the_state_folder_is_the_same_each_time(tmp_path, overrides, folder):
    arguments = Arguments(write(tmp_path, nested(tmp_path)), {}, overrides)
    assert BundleTraining.plan(arguments, {}).folder == tmp_path / folder


def test_a_misspelt_override_is_pointed_out(tmp_path, caplog):
    plan("--config_file", *write(tmp_path, nested(tmp_path)), "--epoch", "2", "--lr", "1")
    assert caplog.messages == ["Nothing in the config uses --epoch. Did you mean '--epochs'?"]


@pytest.mark.parametrize(
    ("missing", "words", "message"),
    [
        ("run", [], "no key 'run'"),
        ("network", [], "refers to '@network', but the config has no key 'network'. Did you mean 'network_def'?"),
        ("train#trainer", [], "no key 'train#trainer' or 'trainer'"),
        ("train#dataloader", [], "no key 'train#dataloader'"),
        ("train#trainer#network", [], "no key 'train#trainer#network'"),
        ("train#trainer#train_data_loader", [], "no key 'train#trainer#train_data_loader'"),
        (None, ["--run", "['$print(@epochs)']"], "does not use 'train#trainer'"),
        (None, ["--trian#dataloader#batch_size", "2"], "no key 'trian'. Did you mean 'train'?"),
        (None, ["--train#handlers#7", "2"], "no key 'train#handlers#7'"),
        (None, ["--lr#x", "2"], "'lr' is 0.1, which has no keys"),
        (None, ["--lr", "%rate"], "no key 'rate'"),
        (None, ["--workers", "2", "--train#dataset#_target_", "IterableDataset"], "'train#dataset' is a stream"),
        (None, ["--workers", "two"], "--workers cannot be 'two'"),
        (None, ["--max_restarts", "-1"], "--max_restarts cannot be '-1'"),
        (None, ["--tracking", "mlfow"], "--tracking cannot be 'mlfow'"),
        (None, ["--device", "cuda:99"], "99"),
        (None, ["multi_gpu_train.json"], "as one argument"),
        (None, ["--config_file", "absent.json"], "absent.json cannot be read"),
        (None, ["--config_file", __file__], "must end in .json"),
        (None, ["--logging_file", "absent.conf"], "absent.conf does not exist"),
    ],
)
def test_refusals_name_the_cause_and_start_nothing(tmp_path, missing, words, message):
    holder = config = nested(tmp_path)
    if missing:
        *parents, last = missing.split("#")
        for parent in parents:
            holder = holder[parent]
        del holder[last]
    result = CliRunner().invoke(
        main,
        [
            "bundle",
            "run",
            *words[:1] * (len(words) == 1),
            "--config_file",
            *write(tmp_path, config),
            *words * (len(words) > 1),
        ],
    )
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (tmp_path / "eval").exists()


@pytest.mark.parametrize(("text", "message"), [("{", "not valid JSON"), ("[]", "not a bundle's config")])
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "train.json").write_text(text)
    result = CliRunner().invoke(main, ["bundle", "run", "--config_file", str(tmp_path / "train.json")])
    assert result.exit_code == 2 and message in result.output and "train.json" in result.output


def test_a_second_training_in_the_folder_is_refused(tmp_path):
    with locked(tmp_path / "eval" / "ddp_ext", ""):
        result = CliRunner().invoke(main, ["bundle", "run", "--config_file", *write(tmp_path, nested(tmp_path))])
    assert result.exit_code == 2 and "give another --state-dir" in result.output


def test_the_overlay_command_prints_a_config_inside_the_package():
    path = Path(CliRunner().invoke(main, ["bundle", "overlay"]).output.strip())
    assert path.parts[-3] == "monai_ddp_ext" and list(json.loads(path.read_text())) == ["ddp_ext"]


def test_the_supervising_process_imports_neither_torch_nor_monai():
    code = "import sys, monai_ddp_ext.bundle.training; assert not {'torch', 'monai'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
