"""Ways to damage a `Store`, each with the kinds of finding that it must give."""

import shutil

from tests.tracking.stores import LATE, LIVER, OTHER, RUN, change, put, swap

NEXT = (LATE + 1, 0.75, 6)
NEXT_LINE = f"{LATE + 1} 0.75 6\n"


def zero_across_lines(s):
    data = s.loss.read_bytes()
    start, end = data.index(b"\n") + 8, data.rindex(b"\n", 0, -1) + 1
    put(s.loss, data[:start] + bytes(end - start) + data[end:])
    s.lose(steps=(1, 2, 3))


def cut_meta_in_a_number(s):
    put(s.meta, s.meta.read_bytes().partition(b"status")[0][:-6])


def zero_meta_in_the_middle(s):
    data = s.meta.read_bytes()
    start = data.index(b"experiment_id") + 4
    put(s.meta, data[:start] + bytes(50) + data[start + 50 :])


def drop_empty_folders(s):
    shutil.rmtree(s.run / "metrics")
    s.lose(), s.lose("val/dice")


def file_for_params(s):
    shutil.rmtree(s.run / "params")
    put(s.run / "params", "oops")


def folder_for_meta(s):
    s.meta.unlink()
    s.meta.mkdir()


def trash_by_hand(s):
    s.add_experiment("9", "old").rename(s.root / ".trash" / "9")


def copied_into_itself(s):
    new = s.add_run("ab" * 16)
    shutil.copytree(s.experiment, s.root / "copy").rename(s.experiment / LIVER)
    shutil.rmtree(new)


def everything_at_once(s):
    s.log(f"{LATE} 0.5 5.0\n\n{LATE} 0.{NEXT_LINE}\0\0\0{LATE} 0.1", (LATE, 0.5, 5), NEXT)
    put(s.meta, "")
    (s.experiment / "meta.yaml").unlink()
    put(s.run / "tags" / "._note", b"\0\5\26\7")
    put(s.root / ".git" / "HEAD", "ref")
    put(s.run / "metrics" / "never", "")
    shutil.rmtree(s.experiment / OTHER / "params")
    (s.experiment / OTHER).rename(s.experiment / "best so far")
    s.move()


DAMAGES = {
    "bare timestamp": ("cut_line", lambda s: s.log(f"{LATE}")),
    "cut step": ("cut_line", lambda s: s.log(f"{LATE} 0.5 1")),
    "joined in the timestamp": ("joined_lines", lambda s: s.log(f"171{NEXT_LINE}", NEXT)),
    "joined after the timestamp": ("joined_lines", lambda s: s.log(f"{LATE}{NEXT_LINE}", NEXT)),
    "joined in the value": ("joined_lines", lambda s: s.log(f"{LATE} 0.1{NEXT_LINE}", NEXT)),
    "joined in the step": ("joined_lines", lambda s: s.log(f"{LATE} 0.1 5{NEXT_LINE}", NEXT)),
    "joined before the step": ("joined_lines", lambda s: s.log(f"{LATE} 0.1 {NEXT_LINE}", NEXT)),
    "joined twice": ("joined_lines", lambda s: s.log(f"{LATE} 0.1{LATE} 0.{NEXT_LINE}", NEXT)),
    "zeros across lines": ("joined_lines", zero_across_lines),
    "zeros at the end": ("zero_bytes", lambda s: s.log(bytes(600_000))),
    "far end of a line": ("bad_line", lambda s: s.log("3125 7\n")),
    "bytes that are not text": ("bad_line", lambda s: s.log(b"\xff\xfe\x80 1 2\n" + NEXT_LINE.encode(), NEXT)),
    "tensor as value": ("bad_line", lambda s: s.log(f"{LATE} tensor(0.5) 5\n")),
    "blank last line": ("blank_line", lambda s: s.log("\r\n")),
    "float step": ("float_number", lambda s: s.log(f"{LATE} 0.5 50.0\n", (LATE, 0.5, 50))),
    "float timestamp": ("float_number", lambda s: s.log(f"{LATE}.25 0.5 5\n", (LATE, 0.5, 5))),
    "half a step": ("fractional_step", lambda s: s.log(f"{LATE} 0.5 5.5\n")),
    "tabs": ("spacing", lambda s: swap(s.loss, b" ", b"\t")),
    "byte order mark": ("spacing", lambda s: put(s.loss, b"\xef\xbb\xbf" + s.loss.read_bytes())),
    "dataset with spaces": ("dataset_name", lambda s: s.log(f"{LATE} 0.5 5 my cases 1a2b3c4d\n", (LATE, 0.5, 5))),
    "empty metric": ("empty_metric", lambda s: (put(s.loss, ""), s.lose())),
    "only a fragment": ("cut_line empty_metric", lambda s: (put(s.loss, "17120"), s.lose())),
    "tag cut in a character": ("bad_value", lambda s: put(s.run / "tags" / "site", "Zü".encode()[:2])),
    "zeroed param": ("bad_value", lambda s: put(s.run / "params" / "lr", bytes(5))),
    "cut model history": ("bad_value", lambda s: put(s.run / "tags" / "mlflow.log-model.history", '[{"run')),
    "binary experiment tag": ("bad_value", lambda s: put(s.experiment / "tags" / "note", b"\xff\xfe")),
    "empty meta": ("lost_metadata", lambda s: put(s.meta, "")),
    "no meta": ("lost_metadata", lambda s: s.meta.unlink()),
    "meta cut in a number": ("lost_metadata", cut_meta_in_a_number),
    "meta with zeros": ("lost_metadata", zero_meta_in_the_middle),
    "meta that is a list": ("lost_metadata", lambda s: put(s.meta, "- a\n- b\n")),
    "meta with a conflict marker": ("lost_metadata", lambda s: swap(s.meta, b"status", b"<<<<<<< HEAD\nstatus")),
    "unknown status": ("lost_metadata", lambda s: change(s.meta, status=9)),
    "unknown stage": ("lost_metadata", lambda s: change(s.meta, lifecycle_stage="actife")),
    "no user": ("lost_metadata", lambda s: change(s.meta, user_id=None)),
    "folder for meta": ("stray lost_metadata", folder_for_meta),
    "status as a word": ("bad_field", lambda s: change(s.meta, status="finished")),
    "float start time": ("bad_field", lambda s: change(s.meta, start_time=1.712e12)),
    "number as name": ("bad_field", lambda s: change(s.meta, run_name=2024)),
    "empty experiment meta": ("lost_metadata", lambda s: put(s.experiment / "meta.yaml", "")),
    "experiment cut in its name": ("lost_metadata", lambda s: swap(s.experiment / "meta.yaml", b"liver\n", b"liv")),
    "no default meta": ("lost_metadata", lambda s: (s.root / "0" / "meta.yaml").unlink()),
    "wrong experiment": ("wrong_id", lambda s: change(s.meta, experiment_id="8")),
    "wrong run id": ("wrong_id", lambda s: change(s.meta, run_id=OTHER, run_uuid=OTHER)),
    "deleted outside the trash": ("wrong_id", lambda s: change(s.experiment / "meta.yaml", lifecycle_stage="deleted")),
    "active in the trash": ("wrong_id", trash_by_hand),
    "experiment renumbered": ("wrong_id moved_artifacts", lambda s: s.experiment.rename(s.root / "5")),
    "experiment renamed": ("misplaced", lambda s: s.experiment.rename(s.root / "liver runs")),
    "run renamed": ("misplaced", lambda s: s.run.rename(s.experiment / "best")),
    "run at the top": ("misplaced", lambda s: s.run.rename(s.root / RUN)),
    "run copied": ("duplicate", lambda s: s.copy(s.run, f"{RUN} copy")),
    "run copied to another experiment": ("duplicate", lambda s: s.copy(s.run, f"../0/{RUN}")),
    "experiment copied": ("duplicate", lambda s: s.copy(s.experiment, f"{LIVER} (1)")),
    "experiment copied into itself": ("duplicate misplaced stray", copied_into_itself),
    "store moved": ("moved_artifacts", lambda s: s.move()),
    "store from Windows": ("moved_artifacts", lambda s: change(s.meta, artifact_uri="file:///C:/mlruns/407/x")),
    "empty folders dropped": ("missing_folder", drop_empty_folders),
    "file for params": ("stray missing_folder", file_for_params),
    "file for trash": ("stray", lambda s: ((s.root / ".trash").rmdir(), put(s.root / ".trash", ""))),
    "editor backup": ("stray", lambda s: put(s.loss.with_name("loss~"), s.loss.read_bytes())),
    "notebook copy": ("stray", lambda s: put(s.run / "metrics/.ipynb_checkpoints/loss-checkpoint", NEXT_LINE)),
    "finder file in inputs": ("stray", lambda s: put(s.run / "inputs" / ".DS_Store", b"\0\0\0\1Bud1")),
    "name that is not text": ("stray", lambda s: put(s.run / "params" / "l\udcffr", "1")),
    "broken link": ("stray", lambda s: s.loss.with_name("old").symlink_to("nowhere")),
    "link to a run": ("stray", lambda s: (s.experiment / "latest").symlink_to(RUN)),
    "archive folder": ("stray", lambda s: put(s.root / "__MACOSX" / "._0", "x")),
    "someone else's meta": ("stray", lambda s: put(s.root / "notes" / "meta.yaml", "author: ann\n")),
    "folder in the registry": ("stray", lambda s: (s.root / "models" / ".ipynb_checkpoints").mkdir(parents=True)),
    "empty input": ("lost_record", lambda s: put(s.run / "inputs" / ("d" * 32) / "meta.yaml", "")),
    "everything at once": (
        "float_number blank_line joined_lines cut_line lost_metadata stray empty_metric missing_folder misplaced "
        "moved_artifacts",
        everything_at_once,
    ),
}
