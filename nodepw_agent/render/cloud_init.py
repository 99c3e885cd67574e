"""cloud-init's user data: a cloud-config is merged into, and anything else follows our boothook."""

import re
from email.encoders import encode_base64
from email.message import Message
from email.mime.multipart import MIMEMultipart
from email.mime.nonmultipart import MIMENonMultipart
from email.mime.text import MIMEText
from email.parser import HeaderParser

from nodepw_agent.findings import usage
from nodepw_agent.host.yamltree import Mapping
from nodepw_agent.render import base, edit, script
from nodepw_agent.render.payload import Payload

_TEMPLATE_FIX = (
    "Fill it in first, and give the result to --base. Or make the output of `render boothook` the "
    "first part of multipart user data, and the template the second."
)
_USUAL_KEY = re.compile(
    r'(?m)(^|")(apt|bootcmd|ca_certs|chpasswd|fqdn|fs_setup|hostname|mounts|ntp|package_\w+|packages'
    r'|password|runcmd|ssh_\w+|timezone|users?|write_files|yum_repos)"?:'
)
_CARRIAGE_RETURN = "\ufdd0"  # Stands in for one while `email` prints, which would make it a \n.
# A first or last tag that would remove line ends from the text around it.
_STRIPS_BEYOND_ITS_ENDS = re.compile(r"\A\s*(\{[{%#]-|[$%]\{~)|-[}%#]\}\s*\Z")


def render_cloud_init(payload: Payload, theirs: bytes | None) -> str:
    data = base.unpacked(theirs or b"")
    text = data.decode(errors="replace")
    with base.reading_as("cloud-init", data, _TEMPLATE_FIX):
        if base.MIME.match(text) or base.OTHER_USER_DATA.match(text):
            return _after_boothook(payload, data)
        body = base.JINJA.sub("", text).lstrip()
        says_its_kind = base.CLOUD_CONFIG.match(text) or (
            base.TAG.match(body) and is_user_data(text)
        )
        try:
            config = base.only_mapping(base.parse_yaml(data))
            if _needs_boothook(config, payload):
                return _after_boothook(payload, data if says_its_kind else _headed(text).encode())
            # `bootcmd` runs before an agent that the image enables; `runcmd` would come after it.
            ours = script.for_payload(payload)
            script.replace_earlier(config, ours, payload)
            edit.merge(config, edit.mapping({"bootcmd": [ours]}))
            return _headed(edit.print_yaml([config], data))
        except base.Unmergeable:
            if not (says_its_kind and (base.JINJA.match(text) or base.TAG.search(text))):
                raise
        return _after_boothook(payload, data)


def render_boothook(payload: Payload, theirs: bytes | None) -> str:
    """cloud-init runs it before all other user data, and merges it with nothing."""
    if theirs is not None:
        raise usage("A boothook is merged with nothing.", "For --base, use: render cloud-init")
    return f"#cloud-boothook\n{script.for_payload(payload)}"


def is_user_data(text: str) -> bool:
    """Whether a text is cloud-init's: by its first line, which may follow tags, or by a key."""
    untagged = base.TAG.sub("", text)
    first_lines = (base.JINJA, base.CLOUD_CONFIG, base.OTHER_USER_DATA, base.MIME)
    if any(each.match(untagged) for each in first_lines) or _USUAL_KEY.search(text):
        return True
    return not base.without_comments(untagged).strip()


def _needs_boothook(config: Mapping, payload: Payload) -> bool:
    modules = base.get(config, "cloud_init_modules")
    skips_bootcmd = modules and not {"bootcmd", "cc_bootcmd"} & set(base.texts(modules))
    # cloud-init's YAML reader is far too slow for a file of the bundle's size.
    return bool(skips_bootcmd or (payload.bundle and not payload.bundle.url))


def _headed(text: str) -> str:
    start = jinja.end() if (jinja := base.JINJA.match(text)) else 0
    return text if base.CLOUD_CONFIG.match(text) else f"{text[:start]}#cloud-config\n{text[start:]}"


def _after_boothook(payload: Payload, theirs: bytes) -> str:
    theirs = script.without_list_entry(theirs)
    ours = MIMEText(render_boothook(payload, None), "cloud-boothook", "us-ascii")
    ours.add_header("Content-Disposition", "attachment", filename="nodepw-agent.sh")
    text = theirs.decode(errors="replace")
    if script.is_ours(text):
        return _multipart(ours)
    if not base.MIME.match(text):
        script.refuse_other_hooks(base.units_in(theirs))
        return _multipart(ours, _plain_part(theirs))
    if text.encode() != theirs:
        cause = "it is MIME that is not UTF-8, which cloud-init cannot read"
        raise base.base_invalid(cause, "Encode its binary parts in base64.")
    return _in_their_message(ours, text.lstrip())


def _in_their_message(ours: Message, text: str) -> str:
    """Their parts stay as typed: parsed and printed again, they could lose a template's tags."""
    message = HeaderParser().parsestr(text)
    if message.get_content_maintype() != "multipart":
        script.refuse_other_hooks(base.units_in(text.encode()))
        return _multipart(ours, message)
    boundary = message.get_boundary() or ""
    head, *parts = re.split(rf"(?m)^(?=--{re.escape(boundary)}(?:--)?[ \t]*\r?$)", text)
    if not boundary or not parts:
        cause = "it is multipart MIME, but no part starts with its boundary"
        raise base.base_invalid(cause, "Start each part with a line of `--` and the boundary.")
    rest = "".join(part for part in parts if not _is_our_part(part))
    script.refuse_other_hooks(base.units_in((head + rest).encode()))
    if base.TAG.search(head):  # Their first part may be inside an `if`, and ours must not be.
        return _multipart(ours, HeaderParser().parsestr(head + rest))
    return f"{head}--{boundary}\n{ours.as_string()}\n{rest}"


def _is_our_part(part: str) -> bool:
    """`part` starts with its boundary's line."""
    contents = base.part_contents(part.partition("\n")[2].encode())
    return len(contents) == 1 and script.is_ours(contents[0].decode(errors="replace"))


def _plain_part(data: bytes) -> Message:
    """As text/plain, which cloud-init tells by its first line, as it would have told the base."""
    text = data.decode(errors="replace")
    # cloud-init expands its own Jinja part by part; any other tool expands the whole message.
    if _STRIPS_BEYOND_ITS_ENDS.search(text) and not base.JINJA.match(text):
        raise base.base_invalid(
            "its first or last tag strips white space, and would join it to our MIME lines",
            "Remove the `-` or `~` that opens the first tag, or that closes the last.",
        )
    # Terraform's `~}` removes the next line end, which must not be the one before our boundary.
    data += b"\n" if data.rstrip(b" \t").endswith(b"~}") else b""
    part = MIMENonMultipart("text", "plain", charset="utf-8")
    is_template = base.EXPANDABLE.search(text) and "\ufffd" not in text
    if is_template or (data.isascii() and b"\r" not in data):
        # base64 would hide a template's tags. cloud-init turns each character of any other part
        # into one byte, which would garble UTF-8, so each byte goes as a character of Latin-1.
        part.set_payload(data.decode("latin-1"))
        part["Content-Transfer-Encoding"] = "8bit"
    else:
        part.set_payload(data)
        encode_base64(part)
    return part


def _multipart(*parts: Message) -> str:
    boundary = "nodepw-agent-part"  # A random one would give other bytes for the same input.
    while any(f"--{boundary}" in part.as_string() for part in parts):
        boundary += "-x"
    for part in parts:
        if not part.is_multipart() and "\r" in (text := str(part.get_payload())):
            part.set_payload(text.replace("\r", _CARRIAGE_RETURN))
    message = MIMEMultipart(boundary=boundary, _subparts=parts).as_string()
    return message.replace(_CARRIAGE_RETURN, "\r")
