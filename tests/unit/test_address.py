import pytest

from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import parse_addresses


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("host:1", ["host:1"]),
        ("host", ["host:8479"]),
        ("  my_host.example.org. : 80 \r\n", ["my_host.example.org.:80"]),
        ("http://host:1", ["host:1"]),
        ("GRPC://host/", ["host:8479"]),
        ("dns:///host:1", ["host:1"]),
        ("[::1]:5", ["[::1]:5"]),
        ("[::1]", ["[::1]:8479"]),
        ("::1", ["[::1]:8479"]),
        ("http://[fe80::1%eth0]:5", ["[fe80::1%eth0]:5"]),
        ("a:1, b ,", ["a:1", "b:8479"]),
    ],
)
def test_as_people_type_them(typed, meant):
    assert list(map(str, parse_addresses(typed))) == meant


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("", "has no host"),
        ("8479", "has no host"),
        (":8479", "has no host"),
        ("host:", "has no port from 1"),
        ("host:0", "has no port from 1"),
        ("host:65536", "has no port from 1"),
        ("host:http", "has no port from 1"),
        ("host:1/path", "has no port from 1"),
        ("https://host:1", "scheme 'https'"),
        ("a b:1", "invalid host name"),
        ("'host'", "invalid host name"),
        ("a:1 b:2", "too many colons"),
        ("::1:8479", "may or may not end in a port"),
        ("[::1", "no closing bracket"),
        ("[::1:8479", "no closing bracket"),
        ("::1]:8479", "no opening bracket"),
        ("[::1]8479", "no colon after its closing bracket"),
        ("[::1]:1:2", "too many colons"),
        ("[host]:1", "no IPv6 address"),
        (("host", 1), "must be a str"),
    ],
)
def test_mistakes_say_what_is_wrong(typed, complaint):
    with pytest.raises(Invalid, match=complaint):
        parse_addresses(typed)
