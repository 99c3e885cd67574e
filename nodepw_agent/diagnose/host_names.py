"""Telling which Node a host name belongs to.

A log's header has the host name, such as `worker`. The Node may be called `worker.example.com`
or, with `with-node-id`, `worker-0123abcd`.
"""

from typing import Generic, TypeVar

from nodepw_agent.agent.names import split_id

T = TypeVar("T")


def host_part(name: str) -> str:
    """The name without its id and its domain."""
    base = split_id(name)[0]
    return base if base.replace(".", "").isdigit() else base.partition(".")[0]


def same_machine(one: str, other: str) -> bool:
    """Whether they are equal, or one is the other without its id or domain."""
    short, long = sorted((one, other), key=len)
    return bool(short) and (short == long or short in _shorter_forms(long))


class ByMachine(Generic[T]):
    """Finds what was filed under any name that same_machine accepts, without trying them all."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[T]] = {}
        self._by_shorter_form: dict[str, list[T]] = {}

    def add(self, name: str, item: T) -> None:
        if name:
            self._by_name.setdefault(name, []).append(item)
            for form in _shorter_forms(name):
                self._by_shorter_form.setdefault(form, []).append(item)

    def find(self, name: str) -> list[T]:
        """What was filed under this very name comes first."""
        under_shorter = (self._by_name.get(form, ()) for form in (name, *_shorter_forms(name)))
        return [
            *(item for items in under_shorter for item in items),
            *self._by_shorter_form.get(name, ()),
        ]


def _shorter_forms(name: str) -> list[str]:
    return [form for form in dict.fromkeys((split_id(name)[0], host_part(name))) if form != name]
