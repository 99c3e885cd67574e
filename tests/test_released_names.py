"""A program that imports what a release had keeps working."""

import importlib
import inspect
import sys
from enum import Enum

import pytest

from tests.support.node import vectors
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
