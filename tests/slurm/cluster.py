"""A real SLURM cluster in a temporary folder. It has a network namespace of its own, with nothing but loopback."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from tests.waiting import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
# Both nodes are this machine. The examples take the first one's name for an address.
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool_%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd_%n.pid
SlurmdLogFile={folder}/slurmd_%n.log
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=127.0.0.1 Port=6818 CPUs=16
NodeName=127.0.0.2 Port=6819 CPUs=16
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def obstacle():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"no {missing[0]}: apt-get install slurmctld slurmd slurm-client munge iproute2"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        return "slurmd and the network namespace need root"
    return None


class Cluster:
    def __init__(self, folder, pid):
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.env["SLURM_CONF"] = str(folder / "slurm.conf")

    def __call__(self, *words, cwd=None):
        done = subprocess.run([*self.enter, *map(str, words)], env=self.env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]


@contextmanager
def started(folder):
    with ExitStack() as stack:

        def daemon(*words, env=None):
            log = stack.enter_context((folder / "daemons.log").open("a"))
            process = stack.enter_context(subprocess.Popen(words, env=env, cwd=folder, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        host = os.uname().nodename.partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        munge = daemon("unshare", "--net", "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30)
        cluster = Cluster(folder, munge.pid)
        cluster("ip", "link", "set", "lo", "up")
        cluster("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # With only 127.0.0.1, glibc resolves no IPv4.
        for words in (["slurmctld"], ["slurmd", "-N", "127.0.0.1"], ["slurmd", "-N", "127.0.0.2"]):
            daemon(*cluster.enter, *words, "-D", env=cluster.env)
        wait_until(lambda: cluster("sinfo", "-h", "-o", "%D %T") == "2 idle", 60)
        try:
            yield cluster
        finally:
            cluster("scancel", "--user=root")
            wait_until(lambda: not cluster("squeue", "-h"), 90)
