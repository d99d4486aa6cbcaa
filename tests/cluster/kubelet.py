"""What a kubelet and the Ascend operator would do with a pod, done with local processes."""

import json
import os
import re
import subprocess

from tests.cluster.servers import run


def kubectl(*args, stdin=None):
    return run("kubectl", *args, stdin=stdin)


def get(*args):
    return json.loads(kubectl("get", *args, "-o=json"))


def set_status(name, status):
    kubectl("patch", name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))


def start_container(pod, injected=None, on_host=()):
    """This machine stands in for the image and the volumes."""
    (container,) = pod["spec"]["containers"]
    variables = {each["name"]: _value(each, pod) for each in container.get("env", [])} | (injected or {})
    command = [_expand(word, variables) for word in container["command"]]
    return subprocess.Popen([*on_host, *command], cwd=container["workingDir"], env=os.environ | variables)


def operator_pods(ascend_job, scheduler_address):
    """Each pod and its variables, as setMindSporeEnv and createPodSpec of Ascend/mind-cluster's operator have them."""
    specs = ascend_job["spec"]["replicaSpecs"]
    roles = [role for role in ("Scheduler", "Worker") if role in specs for _ in range(specs[role]["replicas"])]
    for rank, role in enumerate(roles):
        pod = specs[role]["template"]
        (container,) = pod["spec"]["containers"]
        cards = int(container["resources"]["requests"]["huawei.com/Ascend910"])
        # Volcano adds this when it places the pod.
        pod["metadata"]["annotations"] = {"huawei.com/Ascend910": ",".join(f"Ascend910-{n}" for n in range(cards))}
        (port,) = (each["containerPort"] for each in container["ports"] if each["name"] == "ascendjob-port")
        variables = {
            "MS_SCHED_HOST": scheduler_address,
            "MS_SCHED_PORT": port,
            "MS_LOCAL_WORKER": cards,
            "MS_WORKER_NUM": cards * len(roles),
            "MS_NODE_RANK": rank,
            "MS_SERVER_NUM": 0,
            "MS_ROLE": "MS_SCHED" if role == "Scheduler" else "MS_WORKER",
        }
        yield pod, {name: str(value) for name, value in variables.items()}


def _value(variable, pod):
    if "value" in variable:
        return variable["value"]
    section, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"]).groups()
    return pod["metadata"][section][key]


def _expand(text, variables):
    return re.sub(r"\$\$|\$\((.*?)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)
