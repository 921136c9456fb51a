import logging
import re
import ssl
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
import trustme
from sqlalchemy import Engine, event

from node.errors import ConfigError, StartError
from node.web import monitoring
from node.web.app import create_app
from tests.node import tiny
from tests.peers import LOOPBACK, wait_for
from tests.web.harness import PLAIN_TOKEN, STOW, TOKEN, WebHarness, is_serving


def is_closed(caller):
    with suppress(ConnectionError):
        return caller.recv(1) == b""
    return True


def test_every_route_but_healthz_and_the_sign_in_needs_a_token(web):
    paths = create_app(web.site, web.intake).openapi()["paths"]
    routes = [(method, re.sub("{.*?}", "1", path)) for path, methods in paths.items() for method in methods]
    others = [("get", path) for path in ("/", "/docs", "/healthz", "/healthz/", "/healthz/%2E%2E/metrics")]

    opened = {
        path
        for method, path in routes + others
        if web.http.request(method, web.origin + path, auth=None).status_code != 401
    }

    assert len(routes) > 15
    public = {"/healthz", "/sign-in", "/sign-in/oidc", "/sign-in/oidc/callback"}
    assert {path for path in opened if not path.startswith("/static/")} == public
    assert [web.http.get(web.origin + path).status_code for path in ("/docs", "/openapi.json")] == [404, 404]


@pytest.mark.parametrize(
    ("credentials", "status"),
    [
        (("admin", TOKEN), 200),
        (f"bearer {PLAIN_TOKEN}", 200),
        (("viewer", TOKEN), 401),
        (("admin", TOKEN[:-1]), 401),
        (("", ""), 401),
        (f"Bearer {PLAIN_TOKEN}x", 401),
        (f"Digest {PLAIN_TOKEN}", 401),
        ("Bearer", 401),
        ("Basic a", 401),
        (b"Basic \xff", 401),
    ],
)
def test_a_token_is_accepted_as_bearer_or_as_basic_with_its_own_name(web, credentials, status):
    given = (
        {"auth": credentials}
        if isinstance(credentials, tuple)
        else {"auth": None, "headers": {"Authorization": credentials}}
    )

    response = web.http.get(f"{web.origin}/metrics", **given)

    assert response.status_code == status
    assert ("WWW-Authenticate" in response.headers) == (status == 401)
    assert response.headers["Cache-Control"] == "no-store"


def test_the_metrics_token_opens_the_metrics_and_nothing_else(make_web):
    web = make_web(web={"metrics_token": "scraper"})
    bearer = {"auth": None, "headers": {"Authorization": "Bearer scraper"}}

    paths = ("/metrics", "/dicom-web/studies", "/", "/metrics/")
    assert [web.http.get(web.origin + path, **bearer).status_code for path in paths] == [200, 401, 401, 401]
    assert (
        web.http.post(f"{web.origin}/sign-in", data={"name": "metrics", "token": "scraper"}).status_code
        == 403
    )


def test_a_reload_revokes_a_token_even_on_an_open_connection(make_web):
    web = make_web()
    assert web.http.get("/studies").status_code == 200

    web.reload(web={"tokens": {"admin": "new"}})

    assert web.http.get("/studies").status_code == 401
    assert web.http.get("/studies", auth=("admin", "new")).status_code == 200


@pytest.mark.parametrize(
    ("web", "advice"),
    [
        ({"tokens": {"a": "same", "b": "same"}}, "a token of its own"),
        ({"tokens": {"a:b": "token"}}, "colon"),
        ({"metrics_token": TOKEN}, "open every study"),
        ({"tls": None}, "Give its certificate"),
    ],
)
def test_settings_that_would_mislead_are_refused(tmp_path, web, advice):
    with pytest.raises(ConfigError, match=advice):
        WebHarness(tmp_path, web=web)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://node.example", "Host": "node.example"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_another_sites_page_cannot_store_with_a_browsers_credentials(web, uid, headers, status):
    assert web.store([tiny.dose_screen(uid)], **headers).status_code == status
    assert len(web.search("/studies", StudyInstanceUID=uid)) == (status == 200)


def test_the_log_contains_no_query_and_no_token(web, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "httpx")  # the test's own client
    caplog.set_level(logging.ERROR, "httpcore")
    caplog.handler.setLevel(logging.DEBUG)

    for auth in [("admin", TOKEN), ("SECRET", "SECRET")]:
        web.http.get("/studies?PatientName=SECRET", auth=auth)
        web.http.get("/studies?StudyDate=SECRET", auth=auth)

    assert "wrong token" in caplog.text
    assert "SECRET" not in caplog.text


def test_health_fails_at_the_disks_reserve_and_with_an_unwritable_ledger(make_web, monkeypatch):
    def read_only(connection):
        connection.connection.execute("PRAGMA query_only = ON")

    def state():
        response = web.http.get(f"{web.origin}/healthz", auth=None)
        return response.status_code, response.text

    monkeypatch.setattr(monitoring, "CACHE_SECONDS", 0)
    web = make_web()
    assert (state(), web.audit("probed")) == ((200, "ok\n"), [])

    web.reload(limits={"reserve_mb": 2**40})
    assert state() == (503, "The disk is down to its reserve.\n")

    web.reload()
    event.listen(Engine, "engine_connect", read_only)
    try:
        assert state() == (503, "The ledger cannot be written.\n")
        assert web.http.get("/studies").status_code == 503  # since it could not be audited
    finally:
        event.remove(Engine, "engine_connect", read_only)


def test_a_port_in_use_is_named(web, make_web):
    with pytest.raises(StartError, match=f"{web.port} .Address already in use"):
        make_web(web={"port": web.port})


def test_stopping_does_not_wait_for_a_stalled_upload(tmp_path):
    with WebHarness(tmp_path, limits={"idle_seconds": 3600}) as web:
        caller = web.begin("POST /dicom-web/studies", Content_Type=STOW, Content_Length=10**6)
        caller.sendall(b"--cut\r\n\r\n" + bytes(5000))
        wait_for(web.stored_files)

    with caller:
        assert is_closed(caller)
    assert web.stored_files() == []


def test_a_caller_that_never_finishes_its_headers_is_dropped(make_web):
    with make_web(limits={"idle_seconds": 0.2}).connect() as caller:
        caller.sendall(b"GET /healthz HTTP/1.1\r\nHo")
        assert is_closed(caller)


def test_idle_connections_are_dropped_at_the_limit_but_authenticated_requests_are_not(make_web):
    web = make_web(web={"connections": 2}, limits={"idle_seconds": 3600})
    with web.connect() as oldest, web.connect():
        assert is_serving(web)
        assert is_closed(oldest)

    upload = {"Content_Type": STOW, "Content_Length": 9, "Expect": "100-continue"}
    with web.begin("POST /dicom-web/studies", **upload) as one:
        assert one.recv(12) == b"HTTP/1.1 100"
        with web.begin("POST /dicom-web/studies", **upload) as other:
            assert other.recv(12) == b"HTTP/1.1 100"
            assert not is_serving(web)
    wait_for(lambda: is_serving(web))


def over_https(web, trusted, own=None):
    context = ssl.create_default_context()
    trusted.configure_trust(context)
    if own:
        own.issue_cert("client.example").configure_cert(context)
    with suppress(httpx.TransportError):
        return httpx.get(f"https://{LOOPBACK}:{web.port}/healthz", verify=context, trust_env=False).is_success
    return False


def test_https_refuses_untrusted_certificates_and_takes_renewed_ones_at_a_reload(make_web, tmp_path):
    def renew(authority):
        authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")

    old, new, tls = trustme.CA(), trustme.CA(), {"certificate": "node.pem", "trusted": "authority.pem"}
    renew(old)
    web = make_web(web={"tls": tls})
    renew(new)
    assert [over_https(web, old, own) for own in (old, new, None)] == [True, False, False]
    assert not is_serving(web)  # in plain HTTP

    web.reload(web={"tls": tls})

    assert [over_https(web, *both) for both in [(new, new), (new, old), (old, new)]] == [True, False, False]


@pytest.mark.slow
def test_the_web_server_does_not_import_torch():
    code = "import sys, node.web.server; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
