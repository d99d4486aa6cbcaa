"""Against a real API server and Job controller. The tests play the kubelet and the Ascend operator."""

import json
import re
import sys

import pytest

from tests.cluster.kubelet import get, kubectl, operator_pods, set_status, start_container
from tests.cluster.servers import PATIENCE, kubernetes_cluster, run, until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with kubernetes_cluster(tmp_path_factory.mktemp("kubernetes")) as variables:
        yield variables


@pytest.fixture(scope="module")
def ascend_jobs(kubernetes, fixtures):
    run("kubectl", "create", "-f", fixtures / "mindformers/ascendjob-crd.yaml", env=kubernetes)
    until(lambda: "ascendjobs" in run("kubectl", "api-resources", "--api-group=mindxdl.gitee.com", env=kubernetes))


@pytest.fixture
def job(job, kubernetes, tiny_model, monkeypatch):
    for name, value in kubernetes.items():
        monkeypatch.setenv(name, value)
    volumes = [{"path": str(job.folder), "claim": "work"}, {"path": str(tiny_model), "host_path": "/models"}]
    settings = {"image": "mindlaunch:test", "volumes": volumes, "secrets": ["tokens"], "image_pull_secrets": ["pull"]}
    job.cluster(scheduler="kubernetes", python=sys.executable, kubernetes=settings | {"node_selector": {"fast": "y"}})
    job.cluster(cpus_per_worker=2, memory_gb_per_worker=1.5, time_limit_minutes=60)
    return job


def pods_of(name, count=2):
    def listed():
        pods = get("pods", f"-l=job-name={name.partition('/')[2]}")["items"]
        return len(pods) == count and sorted(pods, key=lambda pod: pod["metadata"]["name"])

    return until(listed)


def report(pod, **status):
    set_status(f"pod/{pod['metadata']['name']}", status)


def in_state(**state):
    return [{"name": "worker", "image": "", "imageID": "", "ready": False, "restartCount": 0, "state": state}]


def run_on_hosts(name, hosts):
    pods = operator_pods(get(name), scheduler_address=hosts[0][0])
    containers = [start_container(*pod, on_host) for pod, (_, on_host) in zip(pods, hosts, strict=True)]
    return [container.wait(PATIENCE) for container in containers]


def test_an_indexed_job_gives_the_results_of_one_process(job):
    name = job.submit().strip()
    pods = pods_of(name)
    assert pods[0]["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "2", "memory": "1536Mi"}
    assert job.status()["state"] == "pending"
    containers = [start_container(pod) for pod in pods]
    report(pods[0], phase="Running")
    assert job.status()["state"] == "running"
    assert [container.wait(PATIENCE) for container in containers] == [0, 0]
    for pod in pods:
        report(pod, phase="Succeeded")
    assert job.until_ended() == "succeeded"
    assert job.results() == job.unbroken_results()


def test_a_failing_pod_ends_the_others(job):
    job.act("fail")
    pods = pods_of(job.submit().strip())
    assert [container.wait(PATIENCE) for container in [start_container(pod) for pod in pods]] == [143, 7]
    report(pods[1], phase="Failed")
    assert job.until_ended() == "failed"
    assert "the last words of worker 1" in job.command("status", job.output)[1]


def test_an_evicted_pod_is_replaced(job):
    job.act("idle")
    name = job.submit().strip()
    pod = pods_of(name)[0]
    container = start_container(pod)
    job.until_idle(times=1)
    container.terminate()
    assert container.wait(PATIENCE) == 143
    # The controller would wait ten seconds from the pod's end.
    ended = in_state(terminated={"exitCode": 143, "finishedAt": "2020-01-01T00:00:00Z"})
    report(pod, phase="Failed", conditions=[{"type": "DisruptionTarget", "status": "True"}], containerStatuses=ended)
    waiting = [pod for pod in pods_of(name, count=3) if pod["status"]["phase"] == "Pending"]
    (job.folder / "go").touch()
    assert [container.wait(PATIENCE) for container in [start_container(pod) for pod in waiting]] == [0, 0]


def test_status_says_why_a_pod_does_not_start(job):
    pod = pods_of(job.submit().strip())[0]
    report(pod, containerStatuses=in_state(waiting={"reason": "ImagePullBackOff", "message": "no such image"}))
    assert job.status()["detail"].endswith("ImagePullBackOff: no such image")
    ended = {"exitCode": 1, "reason": "Error", "message": "No module named launcher\n"}
    report(pod, phase="Failed", containerStatuses=in_state(terminated=ended))
    assert job.until_ended() == "failed"
    assert job.status()["detail"].endswith("Error: No module named launcher")


def test_cancel_deletes_the_job_in_its_own_namespace(job):
    kubectl("create", "namespace", "team")
    job.submit("--cluster.kubernetes.namespace", "team")
    until(lambda: len(get("pods", "-n=team")["items"]) == 2)
    assert job.command("cancel", job.output)[0] == 0
    assert get("jobs,pods", "-n=team")["items"] == []
    assert job.status()["state"] == "cancelled"


def test_a_refusal_is_an_input_error(job):
    assert 'namespaces "nowhere" not found' in job.submit("--cluster.kubernetes.namespace", "nowhere", expect=2)


@pytest.mark.parametrize(("device", "nodes"), [("CPU", 2), ("Ascend", 1), ("Ascend", 3)])
def test_printed_manifests_pass_strict_validation(job, ascend_jobs, device, nodes):
    create = ["create", "--validate=strict", "--dry-run=server", "-o=json", "-f=-"]
    manifest = job.submit("--dry-run", "--device_target", device, "--cluster.nodes", nodes)
    accepted = json.loads(kubectl(*create, stdin=manifest))
    assert accepted["kind"] == {"CPU": "Job", "Ascend": "AscendJob"}[device]
    with pytest.raises(AssertionError, match="unknown field"):
        kubectl(*create, stdin=manifest.replace("workingDir", "workingDirectory"))
    if device == "Ascend":  # the custom resource checks only the shape of its pods
        pods = [pod for pod, _ in operator_pods(accepted, "")]
        assert len(pods) == nodes
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": pods[-1]["spec"]}
        limits = json.loads(kubectl(*create, stdin=json.dumps(pod)))["spec"]["containers"][0]["resources"]["limits"]
        assert limits == {"cpu": "4", "memory": "3Gi", "huawei.com/Ascend910": "2"}


def test_an_ascend_job_on_two_hosts_gives_the_results_of_one_process(job, ascend_jobs, two_hosts):
    job.act("run_on_cpu")
    job.cluster(nodes=2, workers_per_node=1)
    name = job.submit("--device_target", "Ascend").strip()
    assert run_on_hosts(name, two_hosts) == [0, 0]
    set_status(name, {"conditions": [{"type": "Succeeded", "status": "True"}], "replicaStatuses": {}})
    assert job.status()["state"] == "succeeded"
    assert job.results() == job.unbroken_results()


def test_an_ascend_job_that_succeeds_with_workers_missing_has_failed(job, ascend_jobs):
    job.cluster(nodes=2, workers_per_node=8)
    name = job.submit("--device_target", "Ascend").strip()
    for rank in range(8):
        (job.output / f"submissions/1/done/worker-{rank}").touch()
    set_status(name, {"conditions": [{"type": "Succeeded", "status": "True"}], "replicaStatuses": {}})
    assert job.status()["state"] == "failed"
    assert "only 8 of 16 workers are done. Submit it again to resume" in job.status()["detail"]


def test_workers_that_train_on_two_hosts_find_each_other(job, ascend_jobs, two_hosts):
    job.train_on_ascend()
    job.act("all_reduce")
    job.cluster(nodes=2)
    assert run_on_hosts(job.submit().strip(), two_hosts) == [0, 0]
    assert re.findall(r"rank (\d) of 4 has the sum 10", job.logs()) == ["0", "1", "2", "3"]


def test_a_failure_on_one_host_ends_the_other(job, ascend_jobs, two_hosts):
    job.train_on_ascend()
    job.act("fail")
    job.cluster(nodes=2, workers_per_node=1)
    assert run_on_hosts(job.submit().strip(), two_hosts) == [1, 1]
    until(lambda: not job.processes())
