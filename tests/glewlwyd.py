"""Glewlwyd, an OpenID Connect provider from Debian, on loopback. It refuses a sign-in without PKCE."""

import sqlite3
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from tests.peers import LOOPBACK, free_port, system_program, wait_for

CLIENT = {"client_id": "parenchyma", "client_secret": "the-client-secret"}
PASSWORD = "password"  # the package's schema gives it to its own admin, and the tests give it to each user
# Stands in for the provider's own page, for a user who has already signed in there.
LOGIN_PAGE = """<script>
location = new URLSearchParams(location.search).get("callback_url") + "&g_continue";
</script>"""


class Glewlwyd:
    def __init__(self, folder):
        self._folder, self._port, self._running = folder, free_port(), ExitStack()
        self.origin = f"http://localhost:{self._port}"  # to a browser, another site than the console's
        self.issuer = f"{self.origin}/api/oidc"

    def __enter__(self):
        program = Path(system_program("glewlwyd"))
        with ExitStack() as running:
            process = running.enter_context(
                subprocess.Popen([program, "-c", self._install(program.parents[1])])
            )
            running.callback(process.kill)
            self._admin = running.enter_context(self._client())
            wait_for(self._is_up)
            self._set_up()
            self._running = running.pop_all()
        return self

    def __exit__(self, *error):
        self._running.close()

    def _install(self, prefix):
        with closing(sqlite3.connect(database := self._folder / "glewlwyd.sqlite")) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.executescript(
                (prefix / "share/dbconfig-common/data/glewlwyd/install/sqlite3").read_text()
            )
            connection.execute(
                "UPDATE g_user_module_instance SET gumi_parameters = json_set(gumi_parameters, "
                """'$."data-format".groups', json('{"multiple": true, "read": true, "write": true}'))"""
            )
            connection.commit()
        kinds = {"user": "user", "client": "client", "user_auth_scheme": "scheme", "plugin": "plugin"}
        settings = {f"{key}_module_path": prefix / "lib/glewlwyd" / name for key, name in kinds.items()}
        for key in ("user_middleware_module_path", "static_files_path"):
            (self._folder / key).mkdir()
            settings[key] = self._folder / key
        (settings["static_files_path"] / "login.html").write_text(LOGIN_PAGE)
        settings |= {"bind_address": LOOPBACK, "external_url": self.origin, "api_prefix": "api"}
        settings |= {"login_url": "login.html", "log_mode": "console", "log_level": "WARNING"}
        lines = [f'{key} = "{value}"' for key, value in settings.items()]
        lines += [
            f"port = {self._port}",
            "cookie_secure = 0",
            f'database = {{type = "sqlite3"; path = "{database}"}}',
        ]
        lines += ['static_files_mime_types = ({extension = ".html"; mime_type = "text/html"; compress = 0})']
        (config := self._folder / "glewlwyd.conf").write_text("\n".join(lines))
        return config

    def _client(self):
        return httpx.Client(base_url=f"{self.origin}/api", trust_env=False, verify=False, timeout=60)

    def _is_up(self):
        with suppress(httpx.TransportError):
            return self._admin.post(
                "/auth", json={"username": "admin", "password": PASSWORD}
            ).raise_for_status()

    def _set_up(self):
        key = rsa.generate_private_key(65537, 2048)
        parameters = {
            "iss": self.issuer,
            "access-token-duration": 3600,
            "jwt-type": "rsa",
            "jwt-key-size": "256",
            "key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
            "cert": key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode(),
            **dict.fromkeys(("auth-type-code-enabled", "pkce-allowed", "pkce-required", "jwks-show"), True),
            "claims": [
                {"name": "preferred_username", "user-property": "username", "scope": ["profile"]},
                {"name": "groups", "user-property": "groups", "mandatory": True},
            ],
        }
        self._add("/mod/plugin", module="oidc", name="oidc", display_name="OIDC", parameters=parameters)
        for scope in ("profile", "email"):
            self._add("/scope", name=scope, password_required=False)

    def _add(self, path, **body):
        self._admin.post(path, json=body).raise_for_status()

    def add_client(self, redirect_uri):
        self._add(
            "/client",
            **CLIENT,
            confidential=True,
            redirect_uri=[redirect_uri],
            authorization_type=["code"],
            token_endpoint_auth_method=["client_secret_basic"],
        )

    def add_user(self, name, groups):
        """Return a client that has signed in as the user, and has consented to the console's scopes."""
        scopes = ["openid", "profile", "email"]
        self._add("/user", username=name, password=PASSWORD, scope=[*scopes, "g_profile"], groups=groups)
        user = self._running.enter_context(self._client())
        user.post("/auth", json={"username": name, "password": PASSWORD}).raise_for_status()
        user.put(f"/auth/grant/{CLIENT['client_id']}", json={"scope": " ".join(scopes)}).raise_for_status()
        return user


def authorize(user, url):
    """Do what the provider's own page does, and return the URL that it sends the browser back to."""
    return user.get(f"{url}&g_continue").headers["Location"]
