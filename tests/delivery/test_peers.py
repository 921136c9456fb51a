import json

import pytest

from node.config import load_config
from node.errors import ConfigError

PACS = {"ae_title": "PACS", "host": "192.0.2.7"}
HTTPS, HTTP = {"url": "https://pacs.example.org/dicom-web"}, {"url": "http://pacs.example.org/dicom-web"}


@pytest.fixture
def load(tmp_path):
    def load(peer):
        (tmp_path / "site.yaml").write_text(json.dumps({"peers": {"pacs": peer}}))
        return load_config(tmp_path / "site.yaml").peers["pacs"]

    return load


def test_a_peer_is_admitted_only_from_its_addresses_host_names_and_subnets(load):
    peer = load(PACS | {"host": ["198.51.100.0/25", "192.0.2.7", "2001:db8::/64", "localhost"], "port": 104})
    inside = ["192.0.2.7", "::ffff:192.0.2.7", "198.51.100.127", "::ffff:198.51.100.1", "2001:db8::9"]
    outside = ["192.0.2.70", "198.51.100.128", "2001:db8:1::9", "fe80::1%eth0"]
    assert all(map(peer.allows_address, [*inside, "127.0.0.1"]))
    assert not any(map(peer.allows_address, outside))
    assert (peer.address, peer.location) == ("192.0.2.7", "PACS at 192.0.2.7:104")


def test_notices_are_sent_whatever_the_objects_setting(load):
    peer = load(PACS | {"objects": ["sr"]})
    kinds = ["sr", "seg", "capture", "withdrawal", "rejection"]
    assert list(filter(peer.accepts_kind, kinds)) == ["sr", "withdrawal", "rejection"]


def test_tls_can_be_switched_on_and_off(load):
    assert load(PACS | {"tls": True}).tls.client_context().check_hostname
    assert load(PACS | {"tls": False}).tls is None


@pytest.mark.parametrize(
    "peer",
    [
        HTTPS | {"token": "hunter2"},
        HTTP,
        HTTP | {"token": "hunter2", "credentials_over_http": True},
        {"url": "http://localhost:8042/dicom-web/", "username": "node", "password": "hunter2 ü"},
        {"url": "http://[::1]:8042", "token": "hunter2"},
    ],
)
def test_a_valid_dicomweb_peer_is_accepted(load, peer):
    assert load(peer).location == peer["url"]


@pytest.mark.parametrize(
    ("peer", "advice"),
    [
        (PACS | {"host": "192.0.2.0/24", "port": 104}, "A subnet cannot be called"),
        (PACS | {"host": "192.0.2.7/24"}, "Give a subnet by its first address"),
        (PACS | {"host": ["192.0.2.7", "pacs:104"]}, "with no port"),
        (PACS | {"host": []}, "or a list of them"),
        (PACS | {"commitment": True}, "Give this peer a port"),
        (PACS | {"objects": ["pdf"]}, "any of sr, seg and capture"),
        (PACS | {"tls": None}, "Write true or false"),
        (PACS | {"tls": {"trusted": "absent.pem"}}, "absent.pem cannot be read"),
        ({"url": "https://node:hunter2@pacs.example.org"}, "Give credentials under token"),
        ({"url": "https://pacs.example.org/?key=hunter2"}, "Give credentials under token"),
        ({"url": "pacs.example.org/dicom-web"}, "must be a DICOMweb root"),
        ({"url": "ftp://pacs.example.org"}, "must be a DICOMweb root"),
        ({"url": "https://pacs.example.org:99999"}, "must be a DICOMweb root"),
        ({"url": "https://[192.0.2.7]/"}, "must be a DICOMweb root"),
        (HTTP | {"tls": True}, "must begin with https://"),
        (HTTPS | {"token": "hunter2", "username": "node", "password": "hunter2"}, "but not both"),
        (HTTPS | {"password": "hunter2"}, "Give both a username"),
        (HTTPS | {"token": "Bearer hunter2"}, "Give the token alone"),
        (HTTP | {"token": "hunter2"}, "cross the network unencrypted"),
        ({"url": "HTTP://localhost.example.org", "username": "a", "password": "hunter2"}, "unencrypted"),
    ],
)
def test_an_invalid_peer_is_refused_with_advice_that_quotes_no_secret(load, peer, advice):
    with pytest.raises(ConfigError) as error:
        load(peer)
    assert advice in str(error.value)
    assert "hunter2" not in str(error.value)
