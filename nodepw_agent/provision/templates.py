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


def _depends_on_its_column(line: str) -> bool:
    """Whether it may expand to several lines, which fit only at the present indentation."""
    tags = _TAG.findall(line)
    return bool(tags) and (not has_own_text(line) or any(map(_MAKES_LINES.search, tags)))


def has_own_text(text: str) -> bool:
    return bool(_TAG.sub("", text).strip())


def first_changed_line(
    before: str, after: str, openers: tuple[str, ...], wrapped: set[int]
) -> int | None:
    """The first line of `before` with a tag that `after` has lost, reworded or moved.

    A variable on one of the `wrapped` lines is a word of a longer text, and may move.
    """
    kept = {line.rstrip() for line in after.split("\n")}
    kept_tags = set(_TAG.findall(after))
    for number, line in enumerate(before.split("\n"), 1):
        comment = re.search(r"(^|\s)#", _TAG.sub(lambda tag: "x" * len(tag[0]), line))
        code = line[: comment.start()] if comment else line
        # Comments are dropped, which matters only if there is a directive in one.
        tags = _TAG.findall(code) + list(filter(_DIRECTIVE.match, _TAG.findall(line[len(code) :])))
        tags = [tag for tag in tags if tag.startswith(openers)]
        if tags and line.rstrip() not in kept:
            is_lost = any(tag not in kept_tags and tag not in after for tag in tags)
            is_word = number in wrapped and not (
                _DIRECTIVE.search(code) or _MAKES_LINES.search(code)
            )
            if is_lost or (_depends_on_its_column(code) and not is_word):
                return number
    return None
