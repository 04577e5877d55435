"""Fixtures that the end-to-end tests share."""

import json

import pytest
from server import TINY, serve


@pytest.fixture(scope="session")
def expected():
    """What transformers generates with the tiny model."""
    return json.loads((TINY.parent / "expected.json").read_text())


@pytest.fixture(scope="session")
def tiny_server():
    """The tiny model, as "tiny" and "alias", in float32 on the CPU. Tests must leave it idle and whole."""
    with serve(TINY, "--device", "cpu", "--dtype", "float32", "--served-model-name", "tiny", "alias") as server:
        yield server
