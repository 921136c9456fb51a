import re

import pytest
from fastapi.routing import iter_route_contexts
from pydicom.uid import generate_uid

from node.errors import ConfigError
from node.web import server
from node.web.app import create_app
from node.web.roles import DECLARED
from tests.console import situations
from tests.console.harness import ConsoleHarness, text_of
from tests.node import tiny
from tests.web.harness import STOW, TOKEN, WebHarness, body_of

ROLES = ("store", "read", "operate", "admin")
TOKENS = {role: {"token": f"{role}-token", "role": role} for role in ROLES[:3]} | {"admin": TOKEN}
ALLOWED = {
    "public": set(ROLES),
    "store": {"store", "operate", "admin"},
    "read": {"read", "operate", "admin"},
    "operate": {"operate", "admin"},
    "admin": {"admin"},
}
NEEDS = {  # any other route needs read
    "GET /healthz": "public",
    "HEAD /healthz": "public",
    "GET /static/{name}": "public",
    "GET /sign-in": "public",
    "POST /sign-in": "public",
    "GET /sign-in/oidc": "public",
    "GET /sign-in/oidc/callback": "public",
    "POST /dicom-web/studies": "store",
    "POST /dicom-web/studies/{study}": "store",
    "GET /studies/{study}/{name}": "operate",
    "POST /studies/{study}/{name}": "operate",
    "GET /upload": "operate",
    "POST /upload": "operate",
    "POST /peers/echo": "operate",
    "GET /resume": "admin",
    "POST /resume": "admin",
}
POSTS_THAT_ONLY_READ = {"POST /search", "POST /export", "POST /sign-out"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with ConsoleHarness(tmp_path_factory.mktemp("roles"), web={"tokens": TOKENS}, delivery="hold") as harness:
        yield harness


def credentials(role):
    return role, TOKEN if role == "admin" else f"{role}-token"


def routes_of(app):
    return {
        f"{method} {re.sub('^/static/[^/]+', '/static', route.path_format)}": (method, route)
        for route in iter_route_contexts(app.routes)
        for method in route.methods
    }


def test_every_route_declares_a_role_and_only_reading_needs_no_more_than_read(node):
    declared = {
        name: DECLARED.get(route.endpoint, "undeclared") or "public"
        for name, (_, route) in routes_of(create_app(node.site, node.intake)).items()
    }

    assert declared == dict.fromkeys(declared, "read") | NEEDS
    assert {name for name in declared.keys() - NEEDS if not name.startswith("GET")} == POSTS_THAT_ONLY_READ


@pytest.mark.slow
@pytest.mark.parametrize("role", ROLES)
def test_each_role_opens_exactly_its_routes_by_token_and_by_cookie(node, role):
    routes = routes_of(create_app(node.site, node.intake))
    assert len(routes) > 30
    browser = node.signed_in(*credentials(role)) if role != "store" else None
    for name in sorted(routes, key=lambda name: name == "POST /sign-out"):  # it ends the session
        method, route = routes[name]
        needs, path = NEEDS.get(name, "read"), re.sub("{.*?}", "1", route.path_format)
        replies = [node.http.request(method, node.origin + path, auth=credentials(role))]
        if browser and needs != "store":
            replies.append(browser.request(method, path))
        for reply in replies:
            is_refused = reply.status_code == 403 and f"needs the role {needs}" in reply.text
            assert is_refused == (role not in ALLOWED[needs]), name
            assert reply.status_code != 401, name


def test_a_route_that_declares_no_role_is_refused_even_to_an_admin(make_web, monkeypatch):
    def with_undeclared_route(site, intake):
        app = create_app(site, intake)
        app.add_api_route("/new", lambda: "opened")
        return app

    monkeypatch.setattr(server, "create_app", with_undeclared_route)
    web = make_web()

    reply = web.http.get(f"{web.origin}/new")

    assert (reply.status_code, "declares no role" in reply.text) == (403, True)


def test_a_store_token_cannot_tell_whether_the_node_has_a_study(node):
    uid = generate_uid()
    body, scanner = body_of([tiny.dose_screen(uid)]), {"auth": credentials("store")}

    def answers():
        found = node.http.get(f"/studies/{uid}/metadata", **scanner)
        stored = node.http.post(f"/studies/{uid}", content=body, headers={"Content-Type": STOW}, **scanner)
        return found.status_code, stored.status_code, found.text, stored.text

    before = answers()
    node.receive(tiny.make_series(uid, PatientID="OTHER"))

    assert before[:2] == (403, 200)
    assert answers() == before


def test_a_store_token_cannot_sign_in(node):
    reply = node.anonymous_client().post("/sign-in", data={"name": "store", "token": "store-token"})

    assert (reply.status_code, "Set-Cookie" in reply.headers) == (403, False)
    assert "can only store images" in reply.text


@pytest.mark.slow
def test_the_console_offers_each_role_only_what_it_may_do(node):
    held, blocked = node.study(), situations.with_two_patients(node)

    def offered(role):
        user = node.signed_in(*credentials(role))
        pages = "".join(user.get(p).text for p in ("/", "/peers", f"/studies/{held}", f"/studies/{blocked}"))
        return [end for end in ("upload", "echo", "release", "choose") if f'/{end}"' in pages]

    assert offered("read") == []
    assert offered("operate") == ["upload", "echo", "release"]
    assert offered("admin") == ["upload", "echo", "release", "choose"]
    for role, uid, action in (("read", held, "release"), ("operate", blocked, "choose")):
        form = node.confirmation(uid, action)
        refusal = node.signed_in(*credentials(role)).post(f"/studies/{uid}/{action}", data=form)
        assert (refusal.status_code, f"yours is {role}" in text_of(refusal.text)) == (403, True)
    assert [node.report(uid).state for uid in (held, blocked)] == ["held", "blocked"]


def test_a_reload_that_lowers_a_role_ends_its_session(tmp_path):
    with ConsoleHarness(tmp_path) as console:
        console.reload(web={"tokens": {"admin": {"token": TOKEN, "role": "read"}}})

        assert console.user.get("/upload").url.path == "/sign-in"
        assert console.signed_in().get("/upload").status_code == 403


@pytest.mark.parametrize(
    ("tokens", "advice"),
    [
        ({"a": {"token": "hunter2"}}, "missing. Expected the role store, read, operate or admin"),
        ({"a": {"token": "hunter2", "role": "reader"}}, "Expected the role store, read, operate or admin"),
        ({"a": {"tokn": "hunter2", "role": "read"}}, "Did you mean token"),
        ({"a": "hunter2", "role": "store"}, "A role belongs with its token"),
        ({"a": "hunter2", "b": {"token": "hunter2", "role": "store"}}, "a token of its own"),
    ],
)
def test_a_mistake_in_a_role_never_makes_an_admin_or_shows_the_token(tmp_path, tokens, advice):
    with pytest.raises(ConfigError, match=advice) as error:
        WebHarness(tmp_path, web={"tokens": tokens})

    assert "hunter2" not in str(error.value)
