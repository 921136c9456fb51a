"""Single sign-on, against an OpenID Connect provider on loopback."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from node.errors import ConfigError
from tests.glewlwyd import CLIENT, Glewlwyd, authorize
from tests.peers import LOOPBACK, free_port
from tests.web.harness import TOKEN

pytestmark = pytest.mark.slow

ROLES = {"physicians": "read", "radiologists": "operate", "pacs": "admin"}


@pytest.fixture(scope="module")
def provider(tmp_path_factory, console):
    with Glewlwyd(tmp_path_factory.mktemp("provider")) as provider:
        provider.add_client(f"{console.origin}/sign-in/oidc/callback")
        yield provider


@pytest.fixture(scope="module")
def ann(provider):
    return provider.add_user("ann", ["physicians", "radiologists", "choir"])


@pytest.fixture(autouse=True)
def oidc(console, provider):
    settings = {"issuer": provider.issuer, "console_url": console.origin, "roles": ROLES, **CLIENT}
    console.reload(web={"oidc": settings})
    return settings


def begin(console, **params):
    browser = console.anonymous_client()
    return browser, httpx.URL(browser.get("/sign-in/oidc", params=params).headers["Location"])


def sign_in(console, user, **params):
    browser, url = begin(console, **params)
    return browser, browser.get(authorize(user, url))


def role_of(browser):
    opened = [path for path in ("/peers", "/upload", "/resume") if browser.get(path).status_code != 403]
    return (None, "read", "operate", "admin")[len(opened) * (browser.get("/peers").status_code == 200)]


@pytest.mark.parametrize(
    ("name", "groups", "role"),
    [
        ("bo", ["physicians"], "read"),
        ("cy", ["pacs", "physicians"], "admin"),
        ("di", ["choir", "admin", "former-pacs"], None),
        ("ed", [], None),
    ],
)
def test_a_person_gets_the_highest_role_of_their_groups_or_nothing(console, provider, name, groups, role):
    browser, reply = sign_in(console, provider.add_user(name, groups))

    assert (reply.status_code, role_of(browser)) == (303 if role else 403, role)
    actor, _, detail = console.audit("signed-in" if role else "refused")[-1]
    assert actor == f"oidc:{name}"
    assert re.fullmatch(rf"The console, from {LOOPBACK}, subject \w+, role {role or 'none'}", detail)


def test_a_code_is_useless_without_the_verifier_of_the_browser_that_asked_for_it(console, ann, caplog):
    (_, url), (other, others_url) = begin(console), begin(console)

    reply = other.get(httpx.URL(authorize(ann, url)).copy_set_param("state", others_url.params["state"]))

    assert url.params["code_challenge_method"] == "S256"
    assert (reply.status_code, role_of(other)) == (502, None)
    assert "nonce" not in caplog.text  # the provider refused it, before there was an ID token to check


def test_a_callback_works_once_and_only_in_the_browser_that_began_it(console, ann):
    (browser, url), (other, _) = begin(console), begin(console)
    callback = authorize(ann, url)

    assert (other.get(callback).status_code, role_of(other)) == (400, None)
    assert [browser.get(callback).status_code for _ in range(2)] == [303, 400]


def test_an_id_token_with_another_nonce_is_refused(console, ann, caplog):
    browser, url = begin(console)

    reply = browser.get(authorize(ann, url.copy_set_param("nonce", "another")))

    assert (reply.status_code, role_of(browser)) == (502, None)
    assert "nonce" in caplog.text


def test_a_refusal_at_the_provider_returns_to_the_sign_in(console, ann):
    browser, url = begin(console)

    reply = browser.get(
        "/sign-in/oidc/callback", params={"state": url.params["state"], "error": "access_denied"}
    )

    assert (reply.status_code, "did not sign you in" in reply.text, role_of(browser)) == (403, True, None)


@pytest.mark.parametrize(("wanted", "got"), [("/?state=held&a=b,c",) * 2, ("//x.invalid", "/")])
def test_it_returns_to_the_page_that_was_asked_for_on_this_site(console, ann, wanted, got):
    assert sign_in(console, ann, next=wanted)[1].headers["Location"] == got


def test_a_wrong_client_secret_is_explained_in_the_log_without_being_shown(console, ann, oidc, caplog):
    console.reload(web={"oidc": oidc | {"client_secret": "hunter2"}})

    browser, reply = sign_in(console, ann)

    assert (reply.status_code, role_of(browser)) == (502, None)
    assert ("unauthorized_client" in caplog.text, "hunter2" in caplog.text) == (True, False)


def test_tokens_work_while_the_provider_is_down(console, oidc):
    console.reload(web={"oidc": oidc | {"issuer": f"http://{LOOPBACK}:{free_port()}"}})

    assert console.anonymous_client().get("/sign-in/oidc").status_code == 502
    assert role_of(console.signed_in()) == "admin"


def test_a_reload_ends_these_sessions_only_if_it_changes_their_settings(console, ann, oidc):
    browser, _ = sign_in(console, ann)

    console.reload(web={"oidc": oidc, "session_hours": 1})
    assert role_of(browser) == "operate"

    console.reload(web={"oidc": oidc | {"roles": {"pacs": "admin"}}})
    assert (role_of(browser), role_of(console.user)) == (None, "admin")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"issuer": "http://login.example.org"}, "provider's https URL"),
        ({"console_url": "https://node.example.org/console"}, "with no path"),
        ({"roles": {"scanners": "store"}}, "read, operate or admin"),
    ],
)
def test_unsafe_settings_are_refused(console, oidc, change, advice):
    with pytest.raises(ConfigError, match=advice):
        console.reload(web={"oidc": oidc | change})


def test_in_a_browser_a_link_to_a_study_leads_through_the_provider(console, provider, ann, browser):
    uid = console.study()
    page = browser.new_page()
    page.context.add_cookies(
        [{"name": k, "value": v, "url": provider.origin} for k, v in ann.cookies.items()]
    )
    page.goto(f"{console.origin}/studies/{uid}")
    expect(page.get_by_text("admin.token")).to_be_visible()
    page.get_by_label("Name").fill("admin")
    page.get_by_label("Token").fill(f"not {TOKEN}")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("do not match")
    expect(page.get_by_label("Name")).to_have_value("admin")
    expect(page.get_by_label("Token")).to_be_focused()

    page.get_by_role("link", name="Sign in with your organisation").click()

    expect(page).to_have_url(f"{console.origin}/studies/{uid}")
    expect(page.get_by_role("banner")).to_contain_text("oidc:ann")
    assert ("oidc:ann", uid, "In the console") in console.audit("read")
