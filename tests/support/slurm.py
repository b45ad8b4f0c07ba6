"""A real Slurm cluster on two test hosts."""

import textwrap

from support.children import wait_until
from support.programs import need


def start_slurm(hosts, folder):
    """Start a cluster on `hosts`, and return the environment for its commands."""
    munged, slurmctld, slurmd = need("munged", "slurmctld", "slurmd")
    (folder / "key").write_bytes(bytes(range(64)))
    (folder / "key").chmod(0o600)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    socket = folder / "munge"
    (folder / "slurm.conf").write_text(
        textwrap.dedent(f"""\
            ClusterName=test
            SlurmctldHost=host0
            SlurmUser=root
            AuthInfo=socket={socket}
            StateSaveLocation={folder}
            SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd-%n.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0
            ReturnToService=2
            NodeName=host[0-1] CPUs=2
            PartitionName=all Nodes=ALL Default=YES State=UP
        """)
    )
    env = {"SLURM_CONF": folder / "slurm.conf"}
    files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed", "log")]
    hosts[0].popen([munged, "--foreground", "--force", f"--socket={socket}", *files])
    wait_until(socket.exists)
    hosts[0].popen([slurmctld, "-D"], env)
    wait_until(lambda: ":6817" in hosts[0].shell("ss -Hltn"))
    for host in hosts:
        host.popen([slurmd, "-D", "-N", host.name], env)
    sinfo = f"SLURM_CONF={env['SLURM_CONF']} sinfo --noheader --format='%D %T'"
    wait_until(lambda: hosts[0].shell(sinfo) == "2 idle\n")
    return env
