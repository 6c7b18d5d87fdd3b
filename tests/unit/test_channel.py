from types import SimpleNamespace

from coordsvc_proto.net.address import Address
from coordsvc_proto.net.channel import open_with


def options(**arguments):
    api = SimpleNamespace(insecure_channel=lambda target, options: dict(options))
    address = Address("127.0.0.1", 1)
    return open_with(api, address, address, None, **arguments)


def test_no_bandwidth_probe_delays_the_pings_that_watch_a_relay():
    assert options(patience=0.6)["grpc.http2.bdp_probe"] == 0


def test_a_stream_keeps_the_probes_that_widen_its_window():
    assert "grpc.http2.bdp_probe" not in options()
