"""A program that imports what a release had keeps working."""

import importlib
import inspect
import sys
from enum import Enum

import pytest

from nodepw_agent.boot.observe import observe_node
from nodepw_agent.host.root import Root
from nodepw_agent.identity import Identity
from tests.support.node import PASSWORD, vectors
from tests.support.parts import sh

RELEASED = vectors("released-api")


@pytest.mark.parametrize("module", RELEASED)
def test_each_released_name_takes_the_arguments_that_it_took(module):
    for name, released in RELEASED[module].items():
        found = getattr(importlib.import_module(module), name)
        assert callable(found), name
        if released is None or (inspect.isclass(found) and issubclass(found, Enum)):
            continue  # Their signatures are the interpreter's, and differ between its versions.
        parameters = list(inspect.signature(found).parameters.values())
        assert [each.name for each in parameters[: len(released)]] == released, name
        added = parameters[len(released) :]
        assert [each.name for each in added if each.default is each.empty] == [], name


@pytest.mark.parametrize(("path", "members"), vectors("released-members").items())
def test_each_released_class_has_the_members_that_it_had(path, members):
    """A member is a method's arguments, null for a property or constant, or "set" on instances."""
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(module), name)
    for member, arguments in members.items():
        if arguments == "set" and not hasattr(found, member):
            ours = (each for each in found.__mro__ if each.__module__.startswith("nodepw_agent"))
            assert any(f"self.{member}" in inspect.getsource(each) for each in ours), member
        elif isinstance(arguments, list):
            parameters = inspect.signature(getattr(found, member)).parameters.values()
            parameters = [each for each in parameters if each.name != "self"]
            parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            assert [each.name for each in parameters[: len(arguments)]] == arguments, member
            assert all(p.default is not p.empty for p in parameters[len(arguments) :]), member
        else:
            assert hasattr(found, member), member


def test_the_first_releases_decision_gives_what_it_gave(joined):
    decide = importlib.import_module("nodepw_agent.boot.decide")
    merge = importlib.import_module("nodepw_agent.boot.merge")
    joined.remove(PASSWORD)
    joined.set_hostname("node-1.lan")
    root = Root(str(joined.root))
    seen = observe_node(root, None)
    plan = decide.decide(seen, decide.Fresh(Identity("unused")))
    assert (plan.action, plan.record) == ("restored", merge.stored_record(seen))
    assert (plan.naming.to_record, plan.naming.findings[0].code) == ("node-1", "name-held")
    assert not decide.needs_new_password(seen)
    assert (
        importlib.import_module("nodepw_agent.boot.status").assess(root, None).plan.findings == ()
    )
    joined.wipe()
    plan = decide.decide(observe_node(root, None), decide.Fresh(Identity("new"), derived=True))
    assert (plan.action, plan.record.password) == ("derived", "new")


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ModuleNotFoundError, match="never_was"):
        importlib.import_module("nodepw_agent.boot.never_was")
    with pytest.raises(AttributeError, match="never_was"):
        _ = importlib.import_module("nodepw_agent.boot.decide").never_was


def test_the_program_itself_loads_no_old_name():
    script = """
import importlib, pkgutil, sys, nodepw_agent
for each in pkgutil.iter_modules(nodepw_agent.__path__, "nodepw_agent."):
    if not each.name.endswith(".released"):
        path = getattr(importlib.import_module(each.name), "__path__", [])
        for below in pkgutil.walk_packages(path, each.name + "."):
            importlib.import_module(below.name)
print([name for name in sys.modules if name.startswith("nodepw_agent.released")])
"""
    assert sh(sys.executable, "-c", script) == "[]\n"
