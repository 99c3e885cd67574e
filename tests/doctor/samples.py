"""Messages that RKE2, K3s and the kubelet log, and the forms in which logs reach people."""

import json
import tempfile
from pathlib import Path

from tests.support.node import run, vectors

VECTORS = [(case["line"], case["finding"]) for case in vectors("log-lines")]
CASES = [(case["line"], case["finding"]) for case in vectors("log-cases")]

WAITING = "Waiting to retrieve agent configuration; server is not ready: "
CERTIFICATE = WAITING + "/var/lib/rancher/rke2/agent/serving-kubelet.crt: "
REJECTED = VECTORS[2][0]
VERIFY = "unable to verify password for node worker-a: "
FAILED = "Deferred node password secret validation failed: "
COMPLETE = "Deferred node password secret validation complete"
ENSURE = "Failed to ensure node-password secret for node worker-a: "
DEAD_HOOK = (
    'Internal error occurred: failed calling webhook "policy.example": failed to call webhook'
)
KUBELET = "Running kubelet --address=0.0.0.0 --tls-cert-file=/agent/serving-kubelet.crt"
CACERTS = 'Get "https://127.0.0.1:6444/cacerts": '
NO_CA = "failed to get CA certs: "
BAD_CA = "CA cert validation failed: " + CACERTS
CONNECTING = "Failed to validate connection to cluster at https://192.0.2.1:6443: "
PREPARING = "starting kubernetes: preparing server: "
NAME_TAKEN = "duplicate node name found, please use a unique name for this node"
OTHER_NAME = "x509: certificate is valid for oak, localhost, not elm"
UP = "rke2 agent is up and running"
NOISE = 'I0708 22:24:21.000001 1273 reconciler.go:258] "Volume attached" pod="kube-system/dns"'


def answer(status, message):
    return f"Sending HTTP/1.1 {status} response to 192.0.2.21:38064: {message}"


def mismatch(node="worker-a"):
    return answer(403, f"unable to verify password for node {node}: hash does not match")


def lease_conflict(lease="elm"):
    return (
        "failed to update lease, error: Operation cannot be fulfilled on "
        f'leases.coordination.k8s.io "{lease}": the object has been modified; please apply your '
        "changes to the latest version and try again"
    )


MESSAGES = [
    (WAITING + "mkdir /etc/rancher: read-only file system", "damaged-agent-files"),
    (WAITING + "mkdir /etc/rancher/node: permission denied", "damaged-agent-files"),
    (lease_conflict(), None),
    (REJECTED, "rejected-cause-unknown"),
    ("Failed to configure agent: Node password rejected, contents of", "rejected-cause-unknown"),
    (CERTIFICATE + "400 Bad Request", "empty-password"),
    (CERTIFICATE + "503 Service Unavailable", "apiserver-transient"),
    (WAITING + "https://127.0.0.1:6444/v1-rke2/config: 401 Unauthorized", "bad-token"),
    (WAITING + "failed to get CA certs: read: connection reset by peer", "server-unreachable"),
    (
        "Node authorization rejected, retrying without client certificate authentication",
        "node-deleted",
    ),
    ("Unable to write password file: read-only file system", "damaged-agent-files"),
    ("Unable to remove old password file: permission denied", "damaged-agent-files"),
    (
        WAITING + "token CA hash does not match the Cluster CA certificate hash: 1a != 2b",
        "ca-mismatch",
    ),
    (answer(401, "not authorized"), "bad-token"),
    (answer(403, "forbidden"), "bad-token"),
    (answer(400, "node name not set"), "empty-name"),
    (answer(400, "node password not set"), "empty-password"),
    (answer(400, "header node name does not match auth node name"), "name-mismatch"),
    (answer(503, "runtime core not ready"), "apiserver-transient"),
    (answer(401, 'unable to verify node identity: nodes "worker-a" not found'), "node-deleted"),
    (mismatch(), "password-mismatch"),
    ("unable to verify hash for node 'worker-a': hash does not match", "password-mismatch"),
    (answer(403, VERIFY + "password hash not found in node secret"), "corrupt-hash"),
    ("unable to locate hash data for node secret 'worker-a.node-password.k3s'", "corrupt-hash"),
    (answer(403, VERIFY + "illegal base64 data at input byte 86"), "corrupt-hash"),
    (answer(403, VERIFY + "unexpected EOF"), "corrupt-hash"),
    (answer(403, VERIFY + 'Get "https://127.0.0.1:6443/api": unexpected EOF'), "validation-failed"),
    (answer(403, VERIFY + "Unauthorized"), "validation-failed"),
    (answer(403, VERIFY + "read tcp: connection reset by peer"), "apiserver-transient"),
    (
        ENSURE + 'secrets "a.node-password.k3s" is forbidden: exceeded quota',
        "secret-create-refused",
    ),
    (answer(403, VERIFY + "etcdserver: leader changed"), "apiserver-transient"),
    (answer(403, "unable to verify local node password: no match"), "password-mismatch"),
    (answer(500, "unable to read node password file: no such file"), "damaged-agent-files"),
    (answer(403, DEAD_HOOK), "webhook-blocks-secret"),
    (
        "Failed to authenticate request from 192.0.2.21:4711: "
        "invalid username/password combination",
        "bad-token",
    ),
    (ENSURE + DEAD_HOOK, "webhook-blocks-secret"),
    (ENSURE + 'admission webhook "policy.example" denied the request', "webhook-blocks-secret"),
    (ENSURE + 'secrets "worker-a.node-password.k3s" already exists', "secret-cache-race"),
    (ENSURE + "apiserver is shutting down", "apiserver-transient"),
    (FAILED + VERIFY + "hash does not match", "password-mismatch"),
    (FAILED + DEAD_HOOK, "webhook-blocks-secret"),
    ("Unable to remove node password: etcdserver: request timed out", "node-deleted"),
    ("Failed to migrate node-password secrets: " + DEAD_HOOK, "webhook-blocks-secret"),
    ("Failed to migrate node-password secrets: context canceled", "apiserver-transient"),
    ("Deleted orphaned node-password secret a.node-password.k3s created 2025", "node-deleted"),
    ("Failed to delete orphaned node-password secret a.node-password.k3s: EOF", "orphan-secret"),
    ('nodes "b" is forbidden: node "a" is not allowed to modify node "b"', "name-mismatch"),
    ('nodes "b" is forbidden: node "a" cannot modify node "b"', "name-mismatch"),
    ("node 'a' cannot read 'b', only its own Node object", "name-mismatch"),
    ("can only access CSINode with the same name as the requesting node", "name-mismatch"),
    (NO_CA + CACERTS + "context deadline exceeded", "server-unreachable"),
    (NO_CA + "https://192.0.2.1:6443/cacerts: 401 Unauthorized", "server-unreachable"),
    (NO_CA + CACERTS + "http: server gave HTTP response to HTTPS client", "server-unreachable"),
    (BAD_CA + "EOF", "server-unreachable"),
    (WAITING + 'Get "https://cp:9345/v1-rke2/config": no route to host', "server-unreachable"),
    (CONNECTING + "only https:// URLs are supported", "server-unreachable"),
    (BAD_CA + "x509: certificate has expired or is not yet valid", "ca-mismatch"),
    (BAD_CA + "tls: x509: certificate signed by unknown authority", "ca-mismatch"),
    (CONNECTING + "invalid token CA hash length", "bad-token"),
    (PREPARING + "failed to normalize server token; must be in format", "bad-token"),
    (PREPARING + "https://cp:9345/v1-rke2/server-bootstrap: 403 Forbidden", "bad-token"),
    (WAITING + "https://127.0.0.1:6444/v1-k3s/config: 403 Forbidden", "bad-token"),
    ("etcd cluster join failed: " + NAME_TAKEN, "etcd-member"),
    ("ETCD join failed: etcdserver: unhealthy cluster", "etcd-member"),
    ("this server is not a member of the etcd cluster. Found [a], expect: b", "etcd-member"),
    ("the member has been permanently removed from the cluster", "etcd-member"),
    (WAITING + "failed to write node key: no space left on device", "damaged-agent-files"),
    (WAITING + "open /etc/rancher/node/password: read-only file system", "damaged-agent-files"),
    (WAITING + "unable to find interface eth9", "agent-waiting"),
    (answer(403, VERIFY + "EOF"), "corrupt-hash"),
    (answer(403, VERIFY + 'strconv.ParseUint: parsing "x"'), "corrupt-hash"),
    ('Get "https://elm:10250/logs": tls: ' + OTHER_NAME, "name-mismatch"),
    ('nodes "b" is forbidden: node a cannot modify node b', "name-mismatch"),
    (
        'pods "p" is forbidden: node "a" can only create pods with spec.nodeName set to itself',
        "name-mismatch",
    ),
    ('Get "https://db:5432/": x509: certificate is valid for db-0, localhost, not db', None),
    ("error dialing backend: x509: certificate is valid for 127.0.0.1, not 192.0.2.9", None),
    ("Unable to retrieve pull secret, the image pull may not succeed", None),
    (UP, None),
    (COMPLETE, None),
    (KUBELET, None),
    ("Password verified locally for node cp-1", None),
    ("Password verification deferred for node cp-1", None),
    ("Adding node OwnerReference to node-password secret a.node-password.k3s", None),
    ("Migrating node-password secret a.node-password.k3s", None),
    ('nodes "a" is forbidden: node "a" is not allowed to modify taints', None),
    ('failed calling webhook "validate.nginx.ingress.kubernetes.io": EOF', None),
    ('failed calling webhook "validate.externalsecret.external-secrets.io": EOF', None),
    ('failed calling webhook "validation.secretproviderclass.example": EOF', None),
    ('Failed calling webhook, failing open x: failed calling webhook "a.secrets": EOF', None),
    ('secrets "rke2-serving" already exists', None),
    ("Failed password for root from 192.0.2.9 port 22 ssh2", None),
]


def clock(second):
    return f"22:{24 + second // 60}:{second % 60:02}"


def logrus(message, second=0, level="error"):
    return f'time="2024-07-08T{clock(second)}Z" level={level} msg={json.dumps(message)}'


def syslog(message, host="worker-a", second=0, level="error", program="rke2"):
    return f"Jul  8 {clock(second)} {host} {program}[1273]: {logrus(message, second, level)}"


def journal(message, host="worker-a", second=0):
    stamp = str((1720477440 + second) * 10**6)
    return json.dumps({"__REALTIME_TIMESTAMP": stamp, "MESSAGE": message, "_HOSTNAME": host})


def event(message, age):
    reason = "Warning  NodePasswordValidationFailed  "
    if message == COMPLETE:
        reason = "Normal   NodePasswordValidationComplete"
    return f"  {reason}  {age:20} rke2-supervisor  {message}"


FORMS = {
    "bare": str,
    "upper": str.upper,
    "logrus": logrus,
    "syslog": syslog,
    "klog": lambda message: f"E0708 22:24:21.000001 12 x.go:94] err={json.dumps(message)}",
    "journal": lambda message: journal(logrus(message)),
    "journal-bytes": lambda message: journal(list(f"\x1b[31mERRO\x1b[0m[0003] {message}".encode())),
}


def saved(name):
    return (Path(__file__).with_name("cases") / name).read_text().splitlines()


def doctor(*logs):
    """What `doctor --json` says of these logs, on a machine that is no node."""
    with tempfile.TemporaryDirectory() as directory:
        names = [f"log-{number}" for number in range(len(logs))]
        for name, log in zip(names, logs, strict=True):
            Path(directory, name).write_bytes(
                log if isinstance(log, bytes) else "\n".join(log).encode()
            )
        said = run("doctor", *names, "--json", "--root", directory, cwd=directory).stdout
        return json.loads(said.replace(directory, "/mnt"))


def summary(*logs):
    return [(c["code"], c["severity"], c["node"], c["count"]) for c in doctor(*logs)["causes"]]


def severities(*logs):
    return {node: severity for _, severity, node, _ in summary(*logs)}


def codes(*logs):
    return [code for code, *_ in summary(*logs)]


def finding_for(*logs):
    [finding] = doctor(*logs)["findings"]
    return finding


def fix_for(*logs):
    return finding_for(*logs)["fix"]
