"""A private Slurm, a private Kubernetes control plane and two network namespaces, each for one `with` block."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
LOOPBACK = "127.0.0.1"
PATIENCE = 300  # seconds: a worker may have to compile its kernels on a busy machine


def require(*programs, root=False):
    missing = [program for program in programs if not shutil.which(program, path=SEARCH_PATH)]
    missing += ["root"] * (root and os.geteuid() != 0)
    if missing:
        give_up(f"needs {', '.join(missing)}: see .ci/cluster-tools")


def give_up(reason):
    """CI installs everything, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {PATIENCE} s"
        time.sleep(0.1)
    return value


def run(*command, env=None, stdin=None, check=True):
    variables = os.environ | {"PATH": SEARCH_PATH} | (env or {})
    result = subprocess.run(command, env=variables, input=stdin or "", capture_output=True, text=True, timeout=120)
    assert not (check and result.returncode), result.stderr
    return result.stdout


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def daemon(log, *command, env=None):
    with log.open("w") as output:
        variables = os.environ | {"PATH": SEARCH_PATH} | (env or {})
        process = psutil.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [process, *process.children(recursive=True)]:
                each.kill()
        process.wait()


@contextmanager
def slurm_cluster(folder):
    """Two nodes of four CPUs. The partition `urgent` pre-empts the default one. Yields the clients' variables."""
    require("munged", "slurmctld", "slurmd", "sbatch", root=True)
    key, munge = folder / "munge.key", folder / "munge.socket"
    key.write_bytes(secrets.token_bytes(128))
    key.chmod(0o400)
    controller, *ports = free_ports(3)
    host = socket.gethostname().split(".")[0]
    machine = f"NodeHostname={host} NodeAddr={LOOPBACK} CPUs=4 RealMemory=8192"
    nodes = [f"NodeName=n{number} Port={port} {machine}" for number, port in enumerate(ports)]
    settings = f"""
        ClusterName=test
        SlurmctldHost={host}({LOOPBACK})
        SlurmctldPort={controller}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmUser=root
        AuthInfo=socket={munge},cred_expire=5
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool-%n
        SlurmctldPidFile={folder}/controller.pid
        SlurmdPidFile={folder}/%n.pid
        SlurmdParameters=config_overrides
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        MailProg=/bin/true
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
        PreemptType=preempt/partition_prio
        PreemptMode=REQUEUE
        {chr(10).join(nodes)}
        PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
        PartitionName=urgent Nodes=ALL PriorityTier=2
    """
    (folder / "slurm.conf").write_text(settings)
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    with ExitStack() as stack:
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(daemon(folder / "munged.log", "munged", "-F", "--force", f"--socket={munge}", *files))
        until(munge.exists)
        stack.enter_context(daemon(folder / "slurmctld.log", "slurmctld", "-D", "-i", env=env))
        for node in ("n0", "n1"):
            stack.enter_context(daemon(folder / f"{node}.log", "slurmd", "-D", "-N", node, env=env))
        until(lambda: run("sinfo", "-h", "-N", "-p", "main", "-o", "%t", env=env, check=False).split() == ["idle"] * 2)
        yield env


@contextmanager
def kubernetes_cluster(folder):
    """etcd, the API server and the Job controller. There is no kubelet. Yields kubectl's variables."""
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    client, peer, port = free_ports(3)
    store, peers, token = f"http://{LOOPBACK}:{client}", f"http://{LOOPBACK}:{peer}", secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", folder / "accounts.key")
    server = {"server": f"https://{LOOPBACK}:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "tester", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "tester"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    env = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
    etcd = {
        "data-dir": folder / "etcd",
        "unsafe-no-fsync": "true",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    api = {
        "etcd-servers": store,
        "bind-address": LOOPBACK,
        "advertise-address": LOOPBACK,
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-key-file": folder / "accounts.key",
        "service-account-signing-key-file": folder / "accounts.key",
        "service-account-issuer": server["server"],
        "service-cluster-ip-range": "192.0.2.0/24",
        "disable-admission-plugins": "ServiceAccount",
    }
    controllers = {
        "kubeconfig": folder / "kubeconfig",
        "controllers": "job,garbagecollector",
        "secure-port": 0,
        "leader-elect": "false",
    }
    with ExitStack() as stack:

        def start(program, options):
            arguments = [f"--{name}={value}" for name, value in options.items()]
            stack.enter_context(daemon(folder / f"{program}.log", program, *arguments))

        start("etcd", etcd)
        start("kube-apiserver", api)
        until(lambda: run("kubectl", "get", "--raw=/readyz", env=env, check=False) == "ok")
        start("kube-controller-manager", controllers)
        yield env


@contextmanager
def network_namespaces():
    """Two hosts that reach each other and nothing else. Yields each one's address and the prefix that runs on it."""
    require("ip", root=True)
    ip = shutil.which("ip", path=SEARCH_PATH)
    names = [f"mindlaunch-{os.getpid()}-{number}" for number in range(2)]
    addresses = ["192.0.2.1", "192.0.2.2"]
    with ExitStack() as stack:
        for name in names:
            if subprocess.run([ip, "netns", "add", name], capture_output=True).returncode:
                give_up("this machine does not allow network namespaces")
            stack.callback(run, ip, "netns", "delete", name)
        run(ip, "-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1])
        for name, address in zip(names, addresses, strict=True):
            run(ip, "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                run(ip, "-n", name, "link", "set", link, "up")
        yield [(address, [ip, "netns", "exec", name]) for name, address in zip(names, addresses, strict=True)]
