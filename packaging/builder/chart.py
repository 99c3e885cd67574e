"""The Helm chart in deploy/, in the three forms that a cluster can take, and its alert rules."""

import base64
import json
import re
from pathlib import Path

from builder.archives import gzipped
from builder.image import DEFAULT_REPOSITORY, tar_of
from builder.tools import REPOSITORY, BuildError, files_below, run, write
from nodepw_agent import __version__

CHART = REPOSITORY / "deploy/chart"
_NAMESPACE = "kube-system"
_IMAGE_REPOSITORY = re.compile(r"[\w.-]+(:\d+)?(/[a-z0-9][a-z0-9._-]*)+")
_HELM_CHART = """\
# For RKE2 and K3s: apply this file, or put it in a server's manifests directory.
apiVersion: helm.cattle.io/v1
kind: HelmChart
metadata:
  name: nodepw-agent
  namespace: {namespace}
spec:
  targetNamespace: {namespace}
  valuesContent: |-
    image:
      repository: {repository}
  chartContent: {content}
"""


def build(directory: Path, repository: str = DEFAULT_REPOSITORY) -> None:
    """`repository` is where the chart looks for the image unless it is told otherwise."""
    if not _IMAGE_REPOSITORY.fullmatch(repository):
        raise BuildError(f"{repository!r} is no image repository. Write HOST/PATH, with no tag.")
    stem = f"nodepw-agent-{__version__}"
    package = _package(repository)
    write(directory / f"{stem}.tgz", package)
    write(directory / f"{stem}-manifests.yaml", _manifests(directory / f"{stem}.tgz"))
    repair = _manifests(
        directory / f"{stem}.tgz", "--set=installHook=false,autoRepair.enabled=true"
    )
    write(directory / f"{stem}-autorepair.yaml", repair)
    resource = _HELM_CHART.format(
        namespace=_NAMESPACE,
        repository=json.dumps(repository),
        content=base64.b64encode(package).decode(),
    )
    write(directory / f"{stem}-helmchart.yaml", resource)
    write(directory / f"{stem}-alerts.yaml", (CHART / "files/alerts.yaml").read_bytes())


def _manifests(package: Path, *values: str) -> str:
    options = ("--namespace", _NAMESPACE, "--kube-version=1.30.0", "--no-hooks")
    text = run("helm", "template", "nodepw-agent", package, *options, *values)
    # Helm does not manage what kubectl applies.
    return re.sub(r"(?m)^ *(app.kubernetes.io/managed-by|helm.sh/chart): .*\n", "", text)


def _package(repository: str) -> bytes:
    """Not by `helm package`, which dates the files by the clock."""
    texts = {str(path.relative_to(CHART)): path.read_text("utf-8") for path in files_below(CHART)}
    texts["LICENSE"] = (REPOSITORY / "LICENSE").read_text("utf-8")
    if f"\nversion: {__version__}\nappVersion: {__version__}\n" not in texts["Chart.yaml"]:
        raise BuildError(f"Set version and appVersion to {__version__} in {CHART}/Chart.yaml.")
    texts["values.yaml"] = texts["values.yaml"].replace(DEFAULT_REPOSITORY, repository)
    files = {f"nodepw-agent/{name}": (text.encode(), 0o644) for name, text in texts.items()}
    return gzipped(tar_of(files))
