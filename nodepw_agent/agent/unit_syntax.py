"""systemd's syntax: unit files, environment files and command lines."""

import re
from collections.abc import Iterator, Mapping

# Stands for text that only systemd or the agent could work out. No real value can hold it.
UNKNOWN = "\0"

_ESCAPES = dict(zip("abfnrtvs\\\"'", "\a\b\f\n\r\t\v \\\"'", strict=True))


def service_settings(text: str) -> Iterator[tuple[str, str]]:
    """The assignments of the [Service] section, in order."""
    section = pending = ""
    for line in [*text.removeprefix("\ufeff").replace("\r\n", "\n").split("\n"), ""]:
        if line.lstrip().startswith(("#", ";")):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            pending += line[:-1] + " "
            continue
        line, pending = (pending + line).strip(), ""
        if line.startswith("["):
            section = line
        elif section == "[Service]" and "=" in line:
            key, _, value = line.partition("=")
            yield key.strip(), value.strip()


def split_words(text: str) -> list[str]:
    words: list[str] = []
    word: list[str] | None = None
    quote, position = "", 0
    while position < len(text):
        character, position = text[position], position + 1
        if not quote and character in " \t\n\r":
            if word is not None:
                words.append("".join(word))
            word = None
            continue
        word = [] if word is None else word
        if character == "\\":
            character, position = _unescape(text, position)
            word.append(character)
        elif character == quote or (not quote and character in "'\""):
            quote = "" if quote else character
        else:
            word.append(character)
    if word is not None:
        words.append("".join(word) + (UNKNOWN if quote else ""))
    return words


def expand_specifiers(text: str, specifiers: Mapping[str, str]) -> str:
    first, *rest = text.replace("%%", "%\1").split("%")
    known = {**specifiers, "\1": "%", "": "%"}
    return first + "".join(known.get(part[:1], UNKNOWN) + part[1:] for part in rest)


def expand_variables(words: list[str], environment: Mapping[str, str]) -> list[str]:
    """`$NAME` alone gives any number of words; `${NAME}` is text within one."""
    expanded = []
    for word in words:
        if word.startswith("$") and word[1:2] not in ("{", "$"):
            expanded += split_words(environment.get(word[1:], ""))
        elif "$" in word:
            pattern = r"\$\$|\$\{(\w*)\}"
            expanded.append(
                re.sub(pattern, lambda m: "$" if m[1] is None else environment.get(m[1], ""), word)
            )
        else:
            expanded.append(word)
    return expanded


def parse_environment(text: str) -> dict[str, str]:
    """An EnvironmentFile. As in systemd, `export NAME=...` and a line after a BOM set nothing."""
    environment = {}
    characters = iter(text)
    for first in characters:
        if first in " \t\r\n":
            continue
        name = [first]
        for character in characters:
            if character in "\r\n":
                break
            if character == "=" and first not in "#;":
                key, value = "".join(name).rstrip(), _environment_value(characters)
                if key.isascii() and key.isidentifier():
                    environment[key] = value
                break
            name.append(character)
    return environment


def _environment_value(characters: Iterator[str]) -> str:
    value: list[str] = []
    kept = 0  # Blanks after this point are trailing ones.
    quote, bare = "", False
    for character in characters:
        if character == "\\" and quote != "'":
            escaped = next(characters, "")
            if escaped != "\n" and (quote or escaped != "\r"):
                value.append("\\" + escaped if quote and escaped not in '"\\`$' else escaped)
            bare, kept = not quote, len(value)
        elif quote and character == quote:
            quote = ""
        elif not quote and character in "\r\n":
            break
        elif not quote and not bare and character in "'\"":
            quote = character
        elif quote or character not in " \t":
            value.append(character)
            bare, kept = not quote, len(value)
        elif bare:
            value.append(character)
    return "".join(value[:kept])


def _unescape(text: str, position: int) -> tuple[str, int]:
    letter = text[position : position + 1]
    if letter in _ESCAPES:
        return _ESCAPES[letter], position + 1
    numeric = re.compile("x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{2}")
    if match := numeric.match(text, position):
        return chr(int(match[0][1:], 16) if letter in "xu" else int(match[0], 8)), match.end()
    return "\\" + letter, position + 1
