import logging
import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from node.web import auth, sessions
from node.web.app import create_app
from tests.node import tiny
from tests.web.harness import PLAIN_TOKEN, STOW, TOKEN, body_of, is_serving

FORM = "application/x-www-form-urlencoded"
ADMIN = {"name": "admin", "token": TOKEN}


def is_signed_in(client):
    return client.get("/peers", follow_redirects=False).status_code == 200


def test_every_other_page_redirects_an_anonymous_user_to_the_sign_in(console):
    paths = create_app(console.site, console.intake).openapi()["paths"]
    routes = [(method, re.sub("{.*?}", "1", path)) for path, methods in paths.items() for method in methods]
    pages = [route for route in routes if not route[1].startswith(("/dicom-web", "/metrics", "/static/"))]
    anonymous = console.anonymous_client()

    replies = {(method, path): anonymous.request(method, path) for method, path in pages}

    assert len(pages) > 12
    assert {
        route for route, r in replies.items() if not r.headers.get("Location", "").startswith("/sign-in")
    } == {
        ("get", "/sign-in"),
        ("post", "/sign-in"),
        ("get", "/sign-in/oidc"),
        ("get", "/sign-in/oidc/callback"),
    }


def test_a_sign_in_redirects_to_the_page_that_was_requested(console):
    client = console.anonymous_client()
    form = client.get("/?state=held", follow_redirects=True).text
    next_path = re.search(r'name="next" value="(.*?)"', form)[1]

    assert client.post("/sign-in", data=ADMIN | {"next": next_path}).headers["Location"] == "/?state=held"


@pytest.mark.parametrize(
    "next_path", ["//x.invalid", "/\\x.invalid", "/\t/x.invalid", "https://x.invalid", "/a\n"]
)
def test_a_sign_in_never_redirects_to_another_site(console, next_path):
    client = console.anonymous_client()

    assert client.post("/sign-in", data=ADMIN | {"next": next_path}).headers["Location"] == "/"
    assert client.get("/sign-in", params={"next": next_path}).headers["Location"] == "/"


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({}, False),
        ({"X-Forwarded-Proto": "https"}, True),
        ({"Origin": "https://proxy.invalid", "Sec-Fetch-Site": "same-origin"}, True),
    ],
)
def test_the_cookie_is_hidden_from_scripts_and_secure_behind_a_tls_proxy(console, headers, is_secure):
    response = console.anonymous_client(**headers).post("/sign-in", data=ADMIN)

    attributes = set(response.headers["Set-Cookie"].split("; ")[1:])
    assert attributes == {"HttpOnly", "Path=/", "SameSite=lax", *["Secure"] * is_secure}


def test_a_copy_of_the_cookie_is_useless_after_the_sign_out(console):
    user = console.signed_in()
    copy = console.anonymous_client()
    copy.cookies = dict(user.cookies)
    assert is_signed_in(copy)

    user.post("/sign-out")

    assert (is_signed_in(copy), dict(user.cookies)) == (False, {})


def test_a_session_ends_when_its_hours_are_up(make_console, monkeypatch):
    console, began = make_console(web={"session_hours": 2}), time.time()

    def is_signed_in_after(hours):
        monkeypatch.setattr(sessions, "time", SimpleNamespace(time=lambda: began + hours * 3600))
        return is_signed_in(console.user)

    assert [is_signed_in_after(1.9), is_signed_in_after(2.1)] == [True, False]


def test_a_reload_ends_only_the_sessions_of_a_changed_or_removed_token(make_console):
    console = make_console(web={"tokens": {"admin": TOKEN, "ann": "one", "bo": "two"}})
    users = [console.user, console.signed_in("ann", "one"), console.signed_in("bo", "two")]

    console.reload(web={"tokens": {"admin": TOKEN, "ann": "new"}})

    assert [is_signed_in(user) for user in users] == [True, False, False]


def test_restoring_a_removed_token_does_not_restore_its_session(make_console):
    console = make_console()
    console.reload(web={"tokens": {"viewer": "another"}})
    assert console.anonymous_client().get("/sign-in").status_code == 200

    console.reload()

    assert not is_signed_in(console.user)


def test_sign_ins_are_audited_and_a_token_in_the_wrong_field_is_kept_nowhere(make_console, caplog):
    console = make_console()
    caplog.set_level(logging.INFO, "node")

    for name, token in [("viewer", TOKEN), (PLAIN_TOKEN, "viewer")]:
        refusal = console.anonymous_client().post("/sign-in", data={"name": name, "token": token})
        assert (refusal.status_code, "Set-Cookie" in refusal.headers) == (403, False)
    console.user.post("/sign-out")

    where = (None, "The console, from 127.0.0.1")
    assert console.audit("signed-in") == console.audit("signed-out") == [("admin", *where)]
    assert console.audit("refused") == [("viewer", *where), ("unknown", *where)]
    assert PLAIN_TOKEN not in caplog.text


def test_wrong_tokens_in_the_form_and_in_headers_share_one_throttle(make_console, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1000.0)
    monkeypatch.setattr(auth, "time", clock)
    monkeypatch.setattr(auth, "FREE_ATTEMPTS", 4)
    console = make_console()

    def statuses(token):
        in_form = console.anonymous_client().post("/sign-in", data={"name": "admin", "token": token})
        return in_form.status_code, console.http.get("/studies", auth=("admin", token)).status_code

    assert [statuses("stale") for _ in range(3)] == [(403, 401)] * 3
    assert [statuses(TOKEN), statuses("other"), statuses(TOKEN)] == [(303, 200), (403, 401), (429, 429)]
    assert is_signed_in(console.user)

    clock.monotonic = lambda: 1000.0 + auth.SECONDS_PER_ATTEMPT
    assert [statuses(TOKEN), statuses("third")] == [(303, 200), (403, 429)]


def test_an_oversized_sign_in_is_refused(console):
    assert console.anonymous_client().post("/sign-in", data={"name": "x" * 10_000}).status_code == 400
    assert console.anonymous_client().post("/sign-in", files={"name": b"x"}).status_code == 400
    padded = b"&" * 2**16 + f"name=viewer&token={PLAIN_TOKEN}".encode()
    assert (
        console.anonymous_client(**{"Content-Type": FORM}).post("/sign-in", content=padded).status_code == 413
    )


def test_stalled_sign_ins_do_not_block_other_clients(make_console):
    console = make_console(web={"connections": 4})
    head = f"POST /sign-in HTTP/1.1\r\nHost: node\r\nContent-Type: {FORM}\r\nContent-Length: 99\r\n"
    with ExitStack() as stalled:
        for _ in range(4):
            caller = stalled.enter_context(console.connect())
            caller.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert caller.recv(12) == b"HTTP/1.1 100"
        assert is_serving(console)


def test_the_cookie_reads_dicomweb_but_cannot_store_there(console):
    uid = console.study()
    viewer = {"Accept": "application/dicom+json"}

    found = console.user.get(f"/dicom-web/studies/{uid}/metadata", headers=viewer)
    stored = console.user.post(
        "/dicom-web/studies",
        content=body_of([tiny.dose_screen(uid)]),
        headers=viewer | {"Content-Type": STOW},
    )

    assert (found.status_code, stored.status_code) == (200, 401)
    assert ("admin", uid, "The whole study") in console.audit("read")


def test_a_token_in_a_header_opens_no_page_and_a_mistyped_root_is_an_error(console):
    assert console.http.get(f"{console.origin}/peers").status_code == 403
    assert (
        console.http.post(f"{console.origin}/dicomweb/studies", headers={"Accept": "text/html"}).status_code
        == 404
    )


@pytest.mark.parametrize(
    "headers", [{"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {}]
)
def test_a_post_is_refused_unless_it_comes_from_the_consoles_own_page(console, headers):
    user = console.signed_in()
    del user.headers["Origin"]

    assert user.post("/sign-out", headers=headers).status_code in (401, 403)
    assert is_signed_in(user)


def test_no_page_may_be_cached_framed_or_run_inline_scripts(console):
    for path in ("/", "/upload", "/peers", "/models", "/studies/1.2.3", "/nowhere"):
        headers = console.user.get(path).headers
        assert headers["Content-Type"].startswith("text/html")
        assert headers["Cache-Control"] == "no-store"
        assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
        assert not re.search(r"unsafe|\*|https?:", headers["Content-Security-Policy"])
