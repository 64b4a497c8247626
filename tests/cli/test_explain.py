import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from monai_ddp_ext.cli import main
from tests.diagnose.written_logs import LOGS, OOM, traceback

JOB = """
import os, signal, sys
if os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] != sys.argv[1]:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def explain(*args, log=None):
    result = CliRunner().invoke(main, ["explain", *map(str, args)], input=log)
    assert result.exit_code == 0, result.output
    return json.loads(result.output) if "--json" in args else result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_saved_log(encoding, tmp_path):
    path = tmp_path / "Übung 1.log"
    path.write_text("Zürich\n" + LOGS["out of memory at model.to"][0], encoding=encoding, newline="\r\n")
    found = explain(path, "--json")
    assert (found["cause"], found["rank"], found["line"]) == ("gpu_out_of_memory", 3, 7)
    assert found["evidence"] == OOM
    assert "batch size" in found["remedy"]


def test_a_pasted_log_in_words():
    lines = explain("-", log=traceback("KeyError: '[bold]a\x1b]0;b\x07'", rank=2)).splitlines()
    assert lines[:2] == [
        "Training failed on worker 2: a Python error (exception).",
        "Line 6: KeyError: '[bold]a ]0;b '",
    ]


@pytest.mark.parametrize("name", ["absent.log", ""])
def test_what_is_not_a_file_is_a_bad_call(name, tmp_path):
    result = CliRunner().invoke(main, ["explain", str(tmp_path / name)])
    assert result.exit_code == 2
    assert str(tmp_path) in result.output


@pytest.mark.parametrize(
    ("kind", "program"), [("gztar", "zcat"), ("bztar", "bzcat"), ("xztar", "xzcat"), ("zip", "unzip -p")]
)
def test_a_compressed_log_is_refused_with_the_way_to_read_it(kind, program, tmp_path):
    (tmp_path / "train.log").write_text(traceback(OOM))
    packed = Path(shutil.make_archive(str(tmp_path / "packed"), kind, tmp_path, "train.log"))
    for arguments, piped in (([str(packed)], None), (["-"], packed.read_bytes())):
        result = CliRunner().invoke(main, ["explain", *arguments], input=piped)
        assert result.exit_code == 2
        assert f"compressed. Unpack it on the way: {program} FILE" in result.output


def test_no_large_library_is_imported():
    code = "import sys, monai_ddp_ext.diagnose.logs.explain, monai_ddp_ext.cli.doctor; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "monai", "mlflow", "numpy", "pydantic"} & set(modules)


def test_our_own_log_and_report(tmp_path):
    (tmp_path / "job.py").write_text(JOB)

    def run(surviving_attempt):
        flags = ["--nproc-per-node=2", "--max-restarts=1", f"--state-dir={tmp_path}"]
        command = [sys.executable, "-m", "monai_ddp_ext", "run", *flags, "job.py", surviving_attempt]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout

    failed = run("never")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["cause"], report["rank"]) == ("killed", 1)
    for found in (explain("-", "--json", log=failed), explain(tmp_path / "report.json", "--json")):
        assert [found[key] for key in ("cause", "rank", "evidence", "remedy")] == [
            report[key] for key in ("cause", "rank", "evidence", "remedy")
        ]
    recovered = run("1")
    assert explain(tmp_path / "report.json", "--json")["cause"] is None
    for log in (recovered, failed + recovered):
        found = explain("-", "--json", log=log)
        assert found["cause"] is None
        assert "SIGKILL" in found["notes"][0]
