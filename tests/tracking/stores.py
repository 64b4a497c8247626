"""A small file store that both stacks read, and ways to look at it."""

import os
import shutil
import stat

import yaml

T0 = 1_712_000_000_000
LIVER = "407"
RUN, OTHER = "0f" * 16, "e1" * 16
LATE = T0 + 9000


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def append(path, content):
    put(path, path.read_bytes() + (content if isinstance(content, bytes) else content.encode()))


def swap(path, old, new):
    assert old in path.read_bytes()
    put(path, path.read_bytes().replace(old, new))


def change(path, **fields):
    put(path, yaml.safe_dump(yaml.safe_load(path.read_bytes()) | fields))


def age(root):
    """Make the files old, so that nothing waits to see whether they are still being written."""
    for path in (root, *root.rglob("*")):
        if not path.is_symlink():
            os.utime(path, (T0 / 1000, T0 / 1000))
    return root


def snapshot(root):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {str(p.relative_to(root)): (content(p), stat.S_IMODE(p.lstat().st_mode)) for p in root.rglob("*")}


def points_of(seen):
    return {(run_id, *point) for run_id, run in seen["runs"].items() for point in run["points"]}


class Store:
    """Two runs. Damage goes to `run` and its metric `loss`; `points` is what must be read afterwards."""

    def __init__(self, root):
        self.root, self.points, self.runs = root, set(), 0
        (root / ".trash").mkdir(parents=True)
        self.add_experiment("0", "Default")
        self.experiment = self.add_experiment(LIVER, "liver")
        self.run = self.add_run(RUN)
        self.add_run(OTHER)
        self.meta, self.loss = self.run / "meta.yaml", self.run / "metrics" / "loss"

    def add_experiment(self, number, name):
        folder = self.root / number
        fields = {"experiment_id": number, "name": name, "lifecycle_stage": "active", "creation_time": T0 + int(number)}
        put(folder / "meta.yaml", yaml.safe_dump(fields | {"artifact_location": folder.as_uri()}))
        return folder

    def add_run(self, run_id, experiment=LIVER, status=3):
        folder = self.root / experiment / run_id
        fields = {"run_id": run_id, "run_uuid": run_id, "run_name": f"fold-{run_id[:2]}", "experiment_id": experiment}
        fields |= {"user_id": "ann", "status": status, "start_time": T0, "end_time": LATE if status == 3 else None}
        fields |= {"lifecycle_stage": "active", "artifact_uri": (folder / "artifacts").as_uri()}
        put(folder / "meta.yaml", yaml.safe_dump(fields))
        put(folder / "tags" / "mlflow.runName", fields["run_name"])
        put(folder / "params" / "epochs", "5")
        put(folder / "artifacts" / "model.pt", b"\0\x80weights")
        for key in ("loss", "val/dice"):
            rows = [(T0 + 100 * step, repr(1 / (step + 3)), step) for step in range(5)]
            put(folder / "metrics" / key, "".join("{} {} {}\n".format(*row) for row in rows))
            self.points |= {(run_id, key, *row) for row in rows}
        self.runs += 1
        return folder

    def log(self, text, *kept):
        """Append to `loss`. `kept` are the (timestamp, value, step) that must survive."""
        append(self.loss, text)
        self.points |= {(RUN, "loss", time, repr(value), step) for time, value, step in kept}

    def lose(self, key="loss", steps=range(5)):
        self.points = {p for p in self.points if not (p[:2] == (RUN, key) and p[4] in steps)}

    def move(self, name="copied runs"):
        self.root = self.root.rename(self.root.with_name(name))

    def copy(self, folder, name):
        return shutil.copytree(folder, folder.parent / name)
