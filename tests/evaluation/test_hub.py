"""`models add hf:…`, with the real client against a mock of the hub on loopback."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import close_session, constants

from analyzers.models.store import read_card
from parenchyma.training.initial_weights import _download_imagenet_features
from parenchyma.training.recipe import TrainingError
from tests.evaluation.toys import FOREIGN_VALIDATION, edit_card, run

COMMIT = "a1" * 20


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path.strip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        file = self.server.folder / name
        if repository != "lab/toy":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", "v1", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not file.is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        return self.answer(
            200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}, content
        )

    def do_GET(self):
        self.server.downloads.append(self.path)
        self.wfile.write(self.do_HEAD())

    def do_CONNECT(self):
        """Act as a proxy that wants a password."""
        self.answer(407, {})

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.folder, server.downloads = model, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # What HF_ENDPOINT and its like would have set, had the library not been imported already.
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def refusing_proxy(hub, monkeypatch):
    address = f"127.0.0.1:{hub.server_port}"
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", f"http://user:hunter2@{address}")
    monkeypatch.setattr(constants, "ENDPOINT", f"https://{address}")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace("http:", "https:")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    close_session()  # its client reads the proxy variables once
    yield
    close_session()


def test_a_proxy_that_refuses_is_named_without_its_password(refusing_proxy):
    result = run("models", "add", "hf:lab/toy")
    assert (result.exit_code, "hunter2" in result.output) == (2, False)
    assert "(407 Proxy Authentication Required). Behind a proxy, check HTTPS_PROXY." in result.output


def test_training_behind_a_proxy_that_refuses_gives_a_clear_error(refusing_proxy):
    with pytest.raises(TrainingError, match=r"407 Proxy Authentication Required.*check HTTPS_PROXY"):
        _download_imagenet_features()


@pytest.mark.parametrize("address", ["hf:lab/toy", "hf:lab/toy@v1"])
def test_only_the_card_and_weights_are_fetched_from_one_commit_and_as_research(hub, model, store, address):
    for name in ("pytorch_model.bin", "roster.json"):
        (model / name).touch()
    edit_card(model, validation=FOREIGN_VALIDATION)

    assert run("models", "add", address).exit_code == 0

    assert hub.downloads == [
        f"/lab/toy/resolve/{COMMIT}/{name}" for name in ("card.json", "weights.safetensors")
    ]
    assert (store / "toy/weights.safetensors").read_bytes() == (model / "weights.safetensors").read_bytes()
    assert read_card(store / "toy").evidence == "research"


@pytest.mark.parametrize(
    ("address", "change", "message"),
    [
        ("hf:lab/other", {}, "The repository lab/other was not found"),
        ("hf:lab/toy@v9", {}, "has no branch, tag or commit v9"),
        ("hf:lab/../toy", {}, "Write hf:OWNER/NAME"),
        ("lab/toy", {}, "There is no folder lab/toy. For Hugging Face, write hf:"),
        ("hf:lab/toy", {"name": "../../out"}, "is not a model card. name:"),
        ("hf:lab/toy", {"checksum": "0" * 64}, "does not match its card's checksum"),
        ("hf:lab/toy", {"credit": "x" * 2**20}, "is over the limit of 1 MB"),
    ],
)
def test_what_cannot_be_fetched_or_trusted_installs_nothing(hub, model, store, address, change, message):
    edit_card(model, **change)
    result = run("models", "add", address)
    assert (result.exit_code, store.exists()) == (2, False)
    assert message in result.output


def test_a_repository_without_a_card_is_refused_before_any_download(hub, model):
    (model / "card.json").unlink()
    assert "has no card.json, so it is not a Parenchyma model" in run("models", "add", "hf:lab/toy").output
    assert hub.downloads == []
