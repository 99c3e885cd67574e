"""Bases that Terraform, Jinja, Go or clusterctl will expand after we have added to them."""

import re

# What one of those would act on, were it in our own text.
_SYNTAX = re.compile(r"\{[{%#]|\$[{$]|%\{")
_TERRAFORM_DIRECTIVE = r"%\{~?\s*(?:if|else|endif|for|endfor)\b"
_DIRECTIVE = re.compile(rf"{_TERRAFORM_DIRECTIVE}|\{{%")
# A tag that is not closed on its line runs to the end of it.
_TAG = re.compile(
    rf"(?:\$\{{|{_TERRAFORM_DIRECTIVE}).*?(?:\}}|$)|\{{\{{.*?(?:\}}\}}|$)|\{{[%#].*?(?:[%#]\}}|$)",
    re.MULTILINE,
)
_MAKES_LINES = re.compile(r"\bn?indent\b|\\n ")


def would_be_expanded(text: str) -> bool:
    return bool(_SYNTAX.search(text))


def starts_with_tag(text: str) -> bool:
    return bool(_TAG.match(text.lstrip()))


def strips_beyond_its_ends(text: str) -> bool:
    """Whether its first or last tag would remove line ends from the text around it."""
    return bool(re.match(r"\s*(\{[{%#]-|[$%]\{~)", text) or re.search(r"-[}%#]\}\s*\Z", text))


def kind_of(text: str) -> str:
    """The kind of template that the text may be; empty if it has no tag."""
    if not (tag := _TAG.search(text)):
        return ""
    return "Jinja or Go" if tag[0].startswith("{") else "Terraform or clusterctl"


def has_directive(text: str, openers: tuple[str, ...]) -> bool:
    """Such as `if` or `for`, in a tag that starts with one of the openers."""
    return any(_DIRECTIVE.match(tag) and tag.startswith(openers) for tag in _TAG.findall(text))


def first_changed_line(before: str, after: str, openers: tuple[str, ...]) -> int | None:
    """The first line of `before` with a tag that `after` has lost, reworded or moved."""
    kept = {line.rstrip() for line in after.split("\n")}
    for number, line in enumerate(before.split("\n"), 1):
        tags = [tag for tag in _TAG.findall(line) if tag.startswith(openers)]
        if tags and line.rstrip() not in kept:
            # One that expands to several lines fits only at the indentation that it has.
            makes_lines = not _TAG.sub("", line).strip() or any(map(_MAKES_LINES.search, tags))
            if makes_lines or any(tag not in after for tag in tags):
                return number
    return None
