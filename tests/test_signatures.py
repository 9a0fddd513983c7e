"""Editors and notebooks evaluate annotations, so a public one may not name what only a type checker imports."""

import inspect
from importlib import import_module

import pytest

MODULES = ["encdb", "encdb.ingest", "encdb.extractors", "encdb.extractors.scrambled", "encdb.audit", "encdb.gallery"]


def public_functions(module):
    for each in (getattr(module, name) for name in module.__all__):
        members = inspect.getmembers(each) if inspect.isclass(each) else [("", each)]
        for name, member in members:
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) and (name == "__init__" or not name.startswith("_")):
                yield function


@pytest.mark.parametrize("module", MODULES)
def test_public_signatures_can_be_inspected(module):
    unreadable = []
    for function in public_functions(import_module(module)):
        try:
            inspect.signature(function)
        except NameError:
            unreadable.append(function.__qualname__)
    assert unreadable == []
