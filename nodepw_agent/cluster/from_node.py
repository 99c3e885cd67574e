"""`cluster repair --from-node`: a short-lived pod that runs `nodepw-agent hash` on a node.

The hash comes back as the pod's termination message, which the kubelet posts. Unlike the pod's
log, that needs no route from the API server to the kubelet.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nodepw_agent.cluster.api import Document, KubectlFailed, as_clause, list_objects
from nodepw_agent.cluster.fleet import Progress
from nodepw_agent.cluster.hashes import parse_whole_hash
from nodepw_agent.cluster.kubectl import Kubectl
from nodepw_agent.cluster.model import NAMESPACE
from nodepw_agent.cluster.plan import Given, Step
from nodepw_agent.cluster.repair import Interruption
from nodepw_agent.findings import Finding, Problem, error, kubectl_command, on_cluster, warning
from nodepw_agent.host.deadline import Deadline

_NAME_LABEL = "app.kubernetes.io/name"
CHART_LABEL = f"{_NAME_LABEL}=nodepw-agent"
_POD = "nodepw-agent-hash"
_FROM_CHART = ("imagePullSecrets", "serviceAccountName", "priorityClassName")
_USUAL_SECONDS = 300
_PODS_AT_ONCE = 20
_POLL_SECONDS = 0.5
# Reasons for a container's wait that time will not mend.
_STUCK = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")


class PodTemplate(NamedTuple):
    namespace: str
    image: str
    seconds: int
    pull_policy: str = "IfNotPresent"
    settings: Mapping[str, object] = {}

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods"

    def manifest(self, name: str, node: str) -> Document:
        container = {
            "name": "hash",
            "image": self.image,
            "imagePullPolicy": self.pull_policy,
            "args": ["hash"],
            "securityContext": {"privileged": True, "runAsUser": 0},
            "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": True}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        spec = {
            **self.settings,
            "nodeName": node,
            "restartPolicy": "Never",
            # Ends the container even if this program is killed before it deletes the pod.
            "activeDeadlineSeconds": self.seconds,
            "tolerations": [{"operator": "Exists"}],
            "hostPID": True,
            "hostNetwork": True,  # So that it also starts where the pod network is broken.
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [container],
            "volumes": [{"name": "host", "hostPath": {"path": "/", "type": "Directory"}}],
        }
        metadata = {"name": name, "labels": {_NAME_LABEL: _POD}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def find_template(
    kubectl: Kubectl, namespace: str | None, image: str | None, seconds: int | None
) -> PodTemplate:
    """The image is run as root on the host, so it is taken from this namespace only."""
    namespace, seconds = namespace or NAMESPACE, seconds or _USUAL_SECONDS
    try:
        charts = _charts(kubectl, f"namespaces/{namespace}/daemonsets")
    except KubectlFailed as failure:
        if not image or failure.reason != "Forbidden":
            raise
        charts = []
    templates = [_from_daemonset(chart, namespace, seconds) for chart in charts]
    if image:  # The chart's pull secrets may serve for it too.
        settings = templates[0].settings if templates else {}
        return PodTemplate(namespace, image, seconds, settings=settings)
    images = sorted({template.image for template in templates})
    if len(images) == 1:
        return templates[0]
    if images:
        message = f"The DaemonSets in {namespace} have several images: {', '.join(images)}."
        raise Problem("image-unknown", message, "Pick one with --image.")
    elsewhere = _namespaces_with_chart(kubectl)
    raise Problem(
        "image-unknown",
        f"The namespace {namespace} has no DaemonSet of nodepw-agent to take the image from."
        + (f" There is one in: {', '.join(elsewhere)}." if elsewhere else ""),
        f"If that is your release of the chart, add: --namespace {elsewhere[0]}"
        if elsewhere
        else "Name nodepw-agent's image with --image, or install the chart. With a shell on the "
        "node, run `nodepw-agent hash` there and use --hash instead.",
    )


def rehearse_pod(kubectl: Kubectl, template: PodTemplate, node: str) -> Finding | None:
    """Why the API server would not create the pod, if it would not. Changes nothing."""
    try:
        kubectl.request("POST", f"{template.path}?dryRun=All", template.manifest(_POD, node))
    except KubectlFailed as failure:
        return error(
            "hash-pod-refused",
            f"A privileged pod cannot be created in {template.namespace}: {failure.said}.",
            "Use a context that may create pods, and a --namespace that admits privileged ones. "
            "With a shell on the node, run `nodepw-agent hash` there and use --hash instead.",
        )
    return None


def fetch_hashes(
    kubectl: Kubectl,
    template: PodTemplate,
    steps: Sequence[Step],
    progress: Progress,
    interruption: Interruption,
) -> list[Step]:
    """Each step, with its node's hash or else refused. Only a second Ctrl-C leaves pods."""
    fetched: list[Step] = []
    for start in range(0, len(steps), _PODS_AT_ONCE):
        if interruption.status:
            break
        # Named here, so that a pod is deleted even if the answer to its creation is lost.
        batch = steps[start : start + _PODS_AT_ONCE]
        pods = {f"{_POD}-{secrets.token_hex(5)}": step for step in batch}
        progress(f"Waiting for a pod on {', '.join(step.name.node for step in batch)}.")
        try:
            results = _run_pods(kubectl, template, pods, interruption)
        except Problem:
            _delete_all(kubectl, template, pods, progress)
            raise
        left = _delete_all(kubectl, template, pods, progress)
        fetched += [
            step._replace(finding=step.finding or left[pod]) for pod, step in results.items()
        ]
    return fetched


def _run_pods(
    kubectl: Kubectl, template: PodTemplate, pods: dict[str, Step], interruption: Interruption
) -> dict[str, Step]:
    results: dict[str, Step] = {}
    uids: dict[str, str] = {}
    for pod, step in pods.items():
        try:
            created = kubectl.request("POST", template.path, template.manifest(pod, step.name.node))
            uids[pod] = created["metadata"]["uid"]
        except KubectlFailed as failure:
            results[pod] = _failed(step, f"could not be created: {failure.said}")
    deadline = Deadline(template.seconds)
    while waiting := [pod for pod in pods if pod not in results]:
        if not interruption.pause(_POLL_SECONDS):
            break
        is_late = not deadline.remaining
        for pod in waiting:
            document = kubectl.find(f"{template.path}/{pod}")
            if not document or document["metadata"]["uid"] != uids[pod]:
                results[pod] = _failed(pods[pod], "was deleted by something else")
            elif result := _result(pods[pod], document.get("status") or {}, is_late):
                results[pod] = result
    return results


def _result(step: Step, status: Document, is_late: bool) -> Step | None:
    """None while the pod may yet succeed. An admission webhook may have added containers."""
    ours = [each for each in status.get("containerStatuses") or () if each["name"] == "hash"]
    state = ours[0].get("state", {}) if ours else {}
    ended, waiting = state.get("terminated"), state.get("waiting") or {}
    if ended and not ended.get("exitCode"):
        try:
            return step._replace(wanted=Given(parse_whole_hash(ended.get("message", ""))))
        except Problem as problem:
            return _failed(step, f"gave no usable hash. {as_clause(str(problem))}")
    if ended:
        return _failed(step, f"ended with status {ended['exitCode']}: {_why(ended)}")
    if status.get("phase") == "Failed":
        return _failed(step, f"failed: {_why(status)}")
    if waiting.get("reason") in _STUCK:
        return _failed(step, f"cannot start: {_why(waiting)}")
    if is_late:
        state_now = _why(waiting) if waiting else as_clause(status.get("phase", "Pending"))
        return _failed(step, f"did not finish within --timeout. It was at: {state_now}")
    return None


def _why(state: Document) -> str:
    return as_clause(state.get("message") or state.get("reason") or "no reason is given")


def _failed(step: Step, what: str) -> Step:
    node = step.name.node
    finding = error(
        "hash-pod-failed",
        f"{step.name} was left as it is. The pod on {node} {what}.",
        (
            "Mend that, then run this again. If the node has no password left, delete its Secret "
            "and restart its agent: ",
            on_cluster("repair", node, "--force", "--yes"),
        ),
    )
    return step._replace(action="refuse", finding=finding)


def _delete_all(
    kubectl: Kubectl, template: PodTemplate, pods: Iterable[str], progress: Progress
) -> dict[str, Finding | None]:
    return {pod: _delete(kubectl, template, pod, progress) for pod in pods}


def _delete(
    kubectl: Kubectl, template: PodTemplate, pod: str, progress: Progress
) -> Finding | None:
    try:
        # With no grace period, the pod goes even if its kubelet has stopped answering.
        kubectl.request("DELETE", f"{template.path}/{pod}?gracePeriodSeconds=0")
    except KubectlFailed as failure:
        if failure.reason == "NotFound":
            return None
        fix = kubectl_command("-n", template.namespace, "delete", "pod", pod)
        progress(f"A pod may be left behind. To delete it: {kubectl.aim.spell(fix)}")
        return warning("hash-pod-left", f"The pod {pod} was not deleted: {failure.said}.", fix)
    return None


def _from_daemonset(daemonset: Document, namespace: str, seconds: int) -> PodTemplate:
    spec = daemonset["spec"]["template"]["spec"]
    container = (spec.get("initContainers") or spec["containers"])[0]
    settings = {key: spec[key] for key in _FROM_CHART if key in spec}
    return PodTemplate(
        namespace, container["image"], seconds, container["imagePullPolicy"], settings
    )


def _charts(kubectl: Kubectl, path: str) -> list[Document]:
    return list(list_objects(kubectl, f"/apis/apps/v1/{path}", label_selector=CHART_LABEL))


def _namespaces_with_chart(kubectl: Kubectl) -> list[str]:
    try:
        found = _charts(kubectl, "daemonsets")
    except KubectlFailed:
        return []  # It is only a hint, so it needs no right.
    return sorted({daemonset["metadata"]["namespace"] for daemonset in found})
