"""A script cannot tell our worker from torchrun's."""

import json
import subprocess
import sys
import zipapp

import pytest

from monai_ddp_ext.launch import attempt, heartbeat

PORTRAIT = """
import json, os, sys
facts = dict(
    argv=sys.argv, path=sys.path[0], name=__name__, file=__file__, spec=__spec__ and __spec__.name, package=__package__,
    names=sorted(globals()), is_main=vars(sys.modules["__main__"]) is globals(), torch="torch" in sys.modules,
    unbuffered=sys.stdout.write_through,
)
with open(os.environ["MONAI_DDP_STATE_DIR"] + "/portrait.json", "w") as file: json.dump(facts, file)
"""


@pytest.mark.parametrize("target", [["app/__main__.py"], ["-m", "app"], ["app"], ["app.pyz"], ["link.py"]])
def test_the_script_sees_what_python_would_show_it(attempts, target):
    folder = attempts.job.state_dir
    if not (folder / "app").exists():
        (folder / "app").mkdir()
        (folder / "app/__main__.py").write_bytes(b"\xef\xbb\xbf" + PORTRAIT.replace("\n", "\r\n").encode())
        (folder / "link.py").symlink_to("app/__main__.py")
        zipapp.create_archive(folder / "app", folder / "app.pyz")
    argv = [*target, "--local-rank", "-m", "", "a b"]
    subprocess.run([sys.executable, "-u", *argv], cwd=folder, env={"MONAI_DDP_STATE_DIR": folder}, check=True)
    expected = json.loads((folder / "portrait.json").read_text())
    (folder / "portrait.json").unlink()

    assert attempts("", workers=1, argv=argv) is None
    assert json.loads((folder / "portrait.json").read_text()) == expected


def test_classes_of_the_script_can_be_pickled_and_sent_to_spawned_processes(attempts):
    body = """
        import atexit, multiprocessing, pickle
        class Case:
            pass
        def load(case):
            heartbeat("train")  # it has our variables but not our socket
            return case
        if __name__ == "__main__":
            atexit.register(lambda: pickle.dumps(Case()) and open("pickled_at_exit", "w").close())
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert type(pool.apply(load, [Case()])) is Case
    """
    assert attempts(body, workers=1) is None
    assert (attempts.job.state_dir / "pickled_at_exit").exists()


def test_a_forked_process_that_exits_does_not_speak_for_the_worker(attempts):
    assert attempts("if os.fork() == 0: sys.exit(3)\nos.wait()") is None


def test_a_syntax_error_is_named(attempts):
    verdict = attempts("def (", workers=1)
    assert (verdict.cause, verdict.transient) == ("exception", False)
    assert "SyntaxError" in verdict.evidence


def test_a_program_that_is_not_python_is_supervised_too(attempts):
    script = 'if [ $RANK = 1 ]; then echo "cp: No space left on device" >&2; exit 1; fi; sleep 60'
    verdict = attempts("", argv=["sh", "-c", script], python=False)
    assert (verdict.cause, verdict.rank) == ("disk_full", 1)


def test_the_last_phase_is_known_even_after_sigkill(attempts):
    attempts(
        "for phase in ['train'] * 999 + ['save']: heartbeat(phase)\nos.kill(os.getpid(), signal.SIGKILL)", workers=1
    )
    assert (attempts.outcome.records[0].phase, attempts.outcome.records[0].beats) == ("save", 1000)


def test_unsupervised_code_is_on_its_first_attempt(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "2")
    heartbeat("train")
    assert attempt() == 0
