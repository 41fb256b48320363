import pytest

from baton_connector.settings import read_settings
from baton_connector.wire.signing import NO_SECRET, Signer


def own_address():
    return "own.invalid"


def test_settings_are_read_as_people_type_them():
    settings = read_settings({"host": " [::1] ", "port": "5600", "transport": "TCP\n"})
    assert (settings.host, settings.port_at(2), settings.transport) == ("::1", 5602, "tcp")
    assert read_settings({}).port_at(2) == 0


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"lease_sec": 5}, "lease_sec"),
        ({"lease_secs": 0}, "lease_secs"),
        ({"port": 70000}, "port"),
        ({"transport": "rdma"}, "rdma"),
        ({"transport": "shm"}, "TCP only"),
    ],
)
def test_a_bad_setting_is_named(config, named):
    with pytest.raises(ValueError, match=named):
        read_settings(config)


def test_without_a_secret_the_connector_stays_on_loopback():
    assert read_settings({}).hosts(NO_SECRET, own_address) == ("127.0.0.1", "127.0.0.1")
    with pytest.raises(ValueError, match="BATON_KV_SECRET"):
        read_settings({"host": "0.0.0.0"}).hosts(NO_SECRET, own_address)


@pytest.mark.parametrize(
    ("host", "hosts"),
    [
        ("", ("own.invalid", "own.invalid")),
        ("0.0.0.0", ("0.0.0.0", "own.invalid")),
        ("127.0.0.2", ("127.0.0.2", "127.0.0.2")),
    ],
)
def test_peers_are_told_an_address_that_they_can_dial(host, hosts):
    assert read_settings({"host": host}).hosts(Signer("secret"), own_address) == hosts
