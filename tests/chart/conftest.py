import pytest


@pytest.fixture
def needs_helm(program):
    program("helm")
