import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("These tests need a network with only loopback. Run scripts/test-peers.")
