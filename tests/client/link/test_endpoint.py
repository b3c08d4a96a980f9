import grpc
import pytest

from batchwell.client.link.endpoint import Endpoint


@pytest.mark.parametrize(
    ("cause", "explained"),
    [
        ("Connection timed out", "no answer in time"),
        ("No route to host", "no route to host"),
        ("Network is unreachable", "network is unreachable"),
    ],
)
def test_a_host_that_is_gone_is_not_blamed_on_tls(cause, explained):
    details = (
        "failed to connect to all addresses; last error: UNKNOWN: ipv4:127.0.0.1:50051: "
        f"Failed to connect to remote host: getsockopt(SO_ERROR): {cause}"
    )
    assert Endpoint("127.0.0.1:50051")._explain(grpc.StatusCode.UNAVAILABLE, details) == explained
