"""What a node reports on its own Node object: three conditions and one annotation.

Any node, and any controller that may edit Nodes, can write the annotation. So `parse_report` lets
through only booleans, times and short plain words, and nothing in a report may decide a repair.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from enum import Enum
from typing import NamedTuple

from nodepw_agent.wording import parse_time, time_text

ANNOTATION = "nodepw-agent/report"
# As with node-problem-detector's conditions, True is a problem. None may be True on an ordinary
# node: Harvester takes such a node for unhealthy, and never promotes it.
REJECTED = "NodePasswordRejected"
LOST_ON_REBOOT = "IdentityLostOnReboot"
LOST_ON_REIMAGE = "IdentityLostOnReimage"
CONDITIONS = (REJECTED, LOST_ON_REBOOT, LOST_ON_REIMAGE)
# A node writes about once an hour, so it has missed two reports by then.
SILENT_AFTER = timedelta(hours=3)

_FORMAT = 1
_SEE_STATUS = "On the node, `nodepw-agent status` says why and what to do."
_TEXT_LIMIT = 16 << 10
_MOST_FINDINGS = 32
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}Z")
_CODE = re.compile(r"[a-z][a-z0-9-]{0,47}")
_VERSION = re.compile(r"[0-9][0-9A-Za-z.+-]{0,31}")


class Disruption(str, Enum):
    """What a report says that the node would survive, or not."""

    REBOOT = "reboot"
    REIMAGE = "reimage"


class NodeReport(NamedTuple):
    """None, or an empty string, means unknown."""

    reported: datetime
    hooked: bool | None = None
    accepted: bool | None = None
    survives_reboot: bool | None = None
    survives_reimage: bool | None = None
    checked: datetime | None = None  # When the server gave its verdict.
    refusal: str = ""  # The code of the refusal's finding, such as password-mismatch.
    findings: tuple[str, ...] = ()  # The codes that `status` gives on the node.
    version: str = ""
    # Release 0.2.0 reported none of these.
    reimage_requested: bool | None = None  # Whether firmware or a seed is configured.
    has_firmware: bool | None = None  # A TPM or UEFI variables that would keep a record.
    has_password: bool | None = None  # A plain kubelet has none, so no server gives it a verdict.

    def is_silent(self, now: datetime) -> bool:
        """A time far in the future counts too, or one such report would look fresh for ever."""
        return abs(now - self.reported) > SILENT_AFTER


class Condition(NamedTuple):
    type: str
    status: str  # True, False or Unknown
    reason: str
    message: str


def annotation_text(report: NodeReport) -> str:
    fields = {
        "format": _FORMAT,
        "reported": time_text(report.reported),
        "version": report.version,
        "hooked": report.hooked,
        "accepted": report.accepted,
        "checked": report.checked and time_text(report.checked),
        "refusal": report.refusal or None,
        "survives": {"reboot": report.survives_reboot, "reimage": report.survives_reimage},
        "findings": report.findings[:_MOST_FINDINGS],
        "reimage_requested": report.reimage_requested,
        "has_firmware": report.has_firmware,
        "has_password": report.has_password,
    }
    return json.dumps(fields, separators=(",", ":"))


def parse_report(text: object) -> NodeReport | None:
    """Never raises. None if this is no report; a field that is not as it should be is unknown.

    Later releases may add fields, so unknown ones are passed over.
    """
    if not isinstance(text, str) or len(text) > _TEXT_LIMIT:
        return None
    try:
        fields = _mapping(json.loads(text))
    except (ValueError, RecursionError):
        return None
    if fields.get("format") != _FORMAT or not (reported := _time(fields.get("reported"))):
        return None
    survives, codes = _mapping(fields.get("survives")), fields.get("findings")
    codes = codes[:_MOST_FINDINGS] if isinstance(codes, list) else []
    return NodeReport(
        reported,
        hooked=_flag(fields.get("hooked")),
        accepted=_flag(fields.get("accepted")),
        survives_reboot=_flag(survives.get("reboot")),
        survives_reimage=_flag(survives.get("reimage")),
        checked=_time(fields.get("checked")),
        refusal=_word(fields.get("refusal"), _CODE),
        findings=tuple(code for code in codes if _word(code, _CODE)),
        version=_word(fields.get("version"), _VERSION),
        reimage_requested=_flag(fields.get("reimage_requested")),
        has_firmware=_flag(fields.get("has_firmware")),
        has_password=_flag(fields.get("has_password")),
    )


def report_on(node: Mapping[str, object]) -> NodeReport | None:
    """The report on a Node object, as the API server gives it."""
    annotations = _mapping(_mapping(node.get("metadata")).get("annotations"))
    return parse_report(annotations.get(ANNOTATION))


def conditions(report: NodeReport) -> list[Condition]:
    return [
        _condition(
            REJECTED,
            report.accepted,
            ("Accepted", "The server accepts this node's password."),
            (
                "Rejected",
                f"The server refuses this node ({report.refusal}), so its agent could not start "
                "again. `nodepw-agent cluster audit` with its name says what to do.",
            ),
        ),
        _condition(
            LOST_ON_REBOOT,
            report.survives_reboot,
            ("SurvivesReboot", "This node would come back from a reboot as itself."),
            (
                "LostOnReboot",
                f"A reboot would lose this node's identity or its hook. {_SEE_STATUS}",
            ),
        ),
        _reimage_condition(report),
    ]


def _reimage_condition(report: NodeReport) -> Condition:
    if report.survives_reimage is False and not report.reimage_requested:
        # Not False either, which tells whoever waits for it that a re-image is safe.
        message = "Neither firmware nor a seed is configured to keep this node through a re-image."
        return Condition(LOST_ON_REIMAGE, "Unknown", "NotRequested", message)
    return _condition(
        LOST_ON_REIMAGE,
        report.survives_reimage,
        ("SurvivesReimage", "This node would come back from a re-image as itself."),
        ("LostOnReimage", f"A re-image would lose this node's identity. {_SEE_STATUS}"),
    )


def _condition(
    kind: str, is_fine: bool | None, fine: tuple[str, str], problem: tuple[str, str]
) -> Condition:
    if is_fine is None:
        message = "The node could not find out. On it, `nodepw-agent report` says why."
        return Condition(kind, "Unknown", "NotKnown", message)
    return Condition(kind, "False", *fine) if is_fine else Condition(kind, "True", *problem)


def _mapping(value: object) -> Mapping[str, object]:
    return value if isinstance(value, dict) else {}


def _flag(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def _word(value: object, form: re.Pattern[str]) -> str:
    return value if isinstance(value, str) and form.fullmatch(value) else ""


def _time(value: object) -> datetime | None:
    text = _word(value, _TIME)
    try:
        return parse_time(text) if text >= "1970" else None
    except ValueError:
        return None
