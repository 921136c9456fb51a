import json
import re
from pathlib import Path

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from analyzers.models.store import known_models
from analyzers.thresholds import Thresholds
from node.config import Config, load_config, load_config_for_analysis, load_config_for_ledger
from node.config.file import KeySchema
from node.config.peers import DimsePeer
from node.config.tls import Tls
from node.errors import ConfigError

ROOT = Path(__file__).parents[2]
SECRET = "hunter2"
WORDS = [
    "name",
    "match",
    "Modality",
    "min",
    "present",
    "url",
    "token",
    "host",
    "tls",
    "key",
    "web",
    "dimse",
    "",
]
SITE = """\
ae_title: PARENCHYMA
data_dir: data  # beside this file
dicom: {host: 127.0.0.1, port: 11112}
web: {host: 127.0.0.1, port: 8080, tokens: {admin: "${PARENCHYMA_TOKEN}"}}
quiet_seconds: 30
peers:
  pacs: {ae_title: ORTHANC, host: 127.0.0.1, port: 4242}
send_to: [pacs]
research_scores: false
delivery: auto
rules: []
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("PARENCHYMA_TOKEN", SECRET)

    def load(text, encoding="utf-8"):
        (tmp_path / "site.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "site.yaml")

    return load


def test_a_site_file_loads_frozen_with_its_secret_hidden(load, tmp_path):
    config = load(SITE)
    assert config.data_dir == tmp_path / "data"
    assert config.peers["pacs"] == DimsePeer(ae_title="ORTHANC", host="127.0.0.1", port=4242)
    assert config.web.tokens["admin"].get_secret_value() == SECRET
    assert SECRET not in repr(config)
    with pytest.raises(ValidationError):
        config.dicom.port = 104


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_each_example_loads(load, tmp_path, path):
    authority = trustme.CA()
    (tmp_path / "secrets").mkdir()
    authority.cert_pem.write_to_path(tmp_path / "secrets/hospital-ca.pem")
    authority.issue_cert("node.example.org").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "secrets/node.pem"
    )
    for name in ("orthanc-token", "archive-password", "oidc-secret"):
        (tmp_path / "secrets" / name).write_text(name)
    assert load(path.read_text(encoding="utf-8")).send_to == ("pacs",)


def test_the_thresholds_are_read_for_the_node_and_for_analyze(load, tmp_path):
    assert load(SITE).thresholds == Thresholds(-950, -856)
    assert load(f"{SITE}emphysema_hu: -910\ntrapping_hu: -850").thresholds == Thresholds(-910, -850)
    assert load_config_for_analysis(tmp_path / "site.yaml").thresholds == Thresholds(-910, -850)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("emphysema_hu: 950", "emphysema_hu is '950'.* from -1000 to -880"),
        ("trapping_hu: -950", "trapping_hu is '-950'.* must be below the air trapping threshold"),
        ("trapping_hu: -856.5", "trapping_hu is '-856.5'.* a whole number of HU"),
    ],
)
def test_a_wrong_threshold_is_named(load, line, words):
    with pytest.raises(ConfigError, match=f"line 12: {words}"):
        load(SITE + line)


def test_the_rules_in_the_manual_load(load):
    manual = (ROOT / "docs/routing.md").read_text(encoding="utf-8")
    assert len(load(re.search("```yaml\n(.+?)```", manual, re.DOTALL)[1]).rules) == 3
    lines = re.findall(r"^\| `([A-Z][\w.]+: .+?)` \|", manual, re.MULTILINE)
    rules = "".join(f"- name: r{number}\n  match:\n    {line}\n" for number, line in enumerate(lines))
    assert len(load(f"rules:\n{rules}").rules) == 11


def keys_under(schema, prefix=""):
    """Yield every key in full. TLS has one table, wherever it is nested."""
    for name in schema.keys:
        yield prefix + name
        yield from keys_under(schema.child(name), "tls." if name == "tls" else f"{prefix}{name}.")
    if schema.item.keys:
        yield from keys_under(schema.item, f"{prefix[:-1]}[]." if prefix == "rules." else f"{prefix}NAME.")


def test_the_reference_has_a_row_for_every_key_and_for_no_other_key():
    manual = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.+?`) \|", manual.partition("## Keys")[2], re.MULTILINE)
    schema = KeySchema((Config,))
    groups = {"dicom", "limits", "retention", "models", "alerts"}
    assert set(re.findall("`(.+?)`", " ".join(first_cells))) | groups == set(keys_under(schema))


def test_every_key_has_a_description_for_its_error_message():
    def undescribed(schema, key):
        inner = {name: schema.child(name) for name in schema.keys} | (
            {0: schema.item} if schema.item.keys else {}
        )
        found = [each for name, child in inner.items() for each in undescribed(child, (*key, name))]
        return found if inner or schema.description or schema.is_secret else [key]

    assert undescribed(KeySchema((Config,)), ()) == []


@pytest.mark.parametrize("content", [b"hunter2", b"hunter2\n", b"\xef\xbb\xbfhunter2\r\n"])
def test_a_secret_is_read_from_a_file_beside_the_config(load, tmp_path, content):
    (tmp_path / "my token").write_bytes(content)
    config = load(SITE.replace("PARENCHYMA_TOKEN", "file:my token"))
    assert config.web.tokens["admin"].get_secret_value() == SECRET


def test_empty_braces_turn_tls_on(load):
    assert load(SITE.replace("4242}", "4242, tls: {}}")).peers["pacs"].tls == Tls()


def test_a_few_aliases_cannot_fill_the_memory(load, monkeypatch):
    monkeypatch.setattr("node.config.file.MAX_VALUES", 1000)
    levels = [f"k{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(ConfigError, match="exceeds the limit of 1,000 values"):
        load("\n".join(["k0: &a0 x", *levels]))


def test_the_ledger_commands_load_the_config_without_the_models_and_secrets(load, tmp_path):
    text = SITE.replace("PARENCHYMA_TOKEN", "UNSET").replace("false", "[gone]") + "models: {copd: gone}\n"
    text = text.replace("send_to", "  cloud: {url: 'https://a.example', token: '${UNSET}'}\nsend_to")
    with pytest.raises(ConfigError):
        load(text)
    config = load_config_for_ledger(tmp_path / "site.yaml")
    assert (config.data_dir, config.research_scores) == (tmp_path / "data", ("gone",))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.sampled_from(["", "~", "1", "true", "a.example", "${UNSET}", "${file:\0}", "*", "CT"]),
        lambda inner: (
            st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3)
        ),
        max_leaves=6,
    ),
    st.sampled_from(["rules", "peers", "web", "dicom", "limits", "retention", "send_to", "research_scores"]),
)
def test_any_shape_of_file_loads_or_is_refused_by_its_line(tmp_path_factory, value, key):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    refusal = None
    for placed in (value, [value], {"x": value}):
        path.write_text(json.dumps({key: placed}))
        try:
            load_config_for_ledger(path)
        except ConfigError as error:
            refusal = str(error)
        assert refusal is None or refusal.startswith(f"{path}, line 1: {key}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_config(load, encoding):
    assert load(SITE.replace("\n", "\r\n"), encoding) == load(SITE)


@pytest.mark.parametrize("title", ["NO", "0123", "1e3", "on", "1.10", "12:30", "NULL"])
def test_an_ae_title_is_read_as_text(load, title):
    assert load(f"ae_title: {title}").ae_title == title


def test_research_scores_may_name_models(load):
    names = tuple(known_models())
    assert load(f"research_scores: [{', '.join(names)}]").research_scores == names
    assert load("research_scores: yes").research_scores is True


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "quiet_seconds",
            "quiet_secs",
            "line 5: quiet_secs. There is no such key. Did you mean quiet_seconds?",
        ),
        (
            "ae_title: ORTHANC",
            "aetitle: ORTHANC",
            "line 7: peers.pacs.aetitle. There is no such key. Did you",
        ),
        (
            "ae_title: ORTHANC,",
            "",
            "line 7: peers.pacs.ae_title. This key is missing. Expected an AE title",
        ),
        (": 30", ": 30s", "line 5: quiet_seconds is '30s'. Expected a number of seconds"),
        (": 30", ": nan", "line 5: quiet_seconds is 'nan'. Expected a number of seconds"),
        ("11112", "111120", "line 3: dicom.port is '111120'. Expected a port number"),
        ("4242", "0", "line 7: peers.pacs.port is '0'. Expected a port number from 1"),
        ("ORTHANC", "A_TITLE_FAR_TOO_LONG", "ae_title is 'A_TITLE_FAR_TOO_LONG'. An AE title has 1 to 16"),
        ("127.0.0.1, port: 4242", "pacs:104, port: 1", "peers.pacs.host is 'pacs:104'. Give one IP address"),
        ("127.0.0.1, port: 4242", "127.0.0.01, port: 1", "peers.pacs.host is '127.0.0.01'. Give one IP"),
        ("[pacs]", "[pax]", "line 8: send_to. No peer is named 'pax'. Use these names: pacs."),
        ("[pacs]", "[PACS]", "line 8: send_to. No peer is named 'PACS'. Did you mean pacs?"),
        (
            "4242}",
            "4242, tls: {trustd: a.pem}}",
            "peers.pacs.tls.trustd. There is no such key. Did you mean trusted?",
        ),
        ("4242}", "4242, tls: {trusted: a.pem}}", "a.pem cannot be read: No such file"),
        (
            "4242}",
            "4242, tls: maybe}",
            "peers.pacs.tls is 'maybe'. Expected the keys certificate, key, trusted.",
        ),
        (
            "4242}",
            "4242, objects: [sr, pdf]}",
            "peers.pacs.objects[2] is 'pdf'. Expected a list of any of sr",
        ),
        (
            "ORTHANC",
            "ORTHANC, url: 'https://a.example'",
            "peers.pacs.ae_title. There is no such key. The keys here are objects, tls, url",
        ),
        (
            "11112}",
            "11112, tls: {}}",
            "line 3: dicom.tls.certificate. This key is missing. Expected the path of a PEM",
        ),
        (
            "11112}",
            "11112, tls: {certificate: a, key: [b]}}",
            "dicom.tls.key. Expected the path of a PEM file.",
        ),
        ("PARENCHYMA_TOKEN", "file:absent", "absent cannot be read: No such file or directory."),
        ("PARENCHYMA_TOKEN", "file:site.yaml", "site.yaml must contain only the value, on one line."),
        ("[pacs]", "pacs", "line 8: send_to is 'pacs'. Expected a list"),
        (", port: 4242", "", "until you give that peer a port"),
        ("port: 11112", "port:11112", "line 3: dicom.port. Put a space after the colon."),
        ("auto", "", "line 10: delivery is ''. Expected auto or hold."),
        ("false", "maybe", "line 9: research_scores is 'maybe'. Expected true, false or a list"),
        ("rules: []", "rules: [{match: {Modality: CT}}]", "line 11: rules[1].name. This key is missing."),
        ("rules: []", "rules: {name: all}", "line 11: rules. Expected a list of rules, each starting with"),
        ("rules: []", "delivery: hold", "line 11: delivery. It is already set on line 10."),
        ("rules: []", "rules: &a [*a]", "nested too deeply"),
        ("  pacs:", "\tpacs:", "line 7: YAML allows no tab here. Use spaces."),
        ("delivery", "---\ndelivery", "Found a second YAML document"),
        ("[pacs]", "*pacs", "line 8: not valid YAML at column 10."),
        ("[pacs]", "[pacs", "line 9: not valid YAML at column 16, in an entry that starts on line 8."),
        ("ae_title: PARENCHYMA", "ae_title:\xa0PARENCHYMA", "The file contains a no-break space"),
        (
            "PARENCHYMA_TOKEN",
            "UNSET_TOKEN",
            "line 4: web.tokens. The environment variable UNSET_TOKEN is not",
        ),
        ('"${PARENCHYMA_TOKEN}"', "${PARENCHYMA_TOKEN}", "line 4: not valid YAML"),
        (
            "{host: 127.0.0.1, port: 11112}",
            "11112",
            "line 3: dicom is '11112'. Expected the keys host, port, tls.",
        ),
        (SITE, "# nothing", "has no `key: value` lines"),
    ],
)
def test_an_error_is_reported_with_its_line_and_its_fix(load, old, new, message):
    with pytest.raises(ConfigError) as error:
        load(SITE.replace(old, new))
    assert message in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "web: {tokens: hunter2}",
        "web: {tokens: [hunter2]}",
        "web: {tokens: {admin:hunter2}}",
        "web: {tokens: {admin: *hunter2}}",
        "web: {tokens: {admin: !hunter2!x y}}",
        "web: {tokens: {admin: 'hunter2}}",
        "web: {tokens: {admin: hunter2, admin: hunter2}}",
        "web: {token: hunter2}",
        "web: {token:hunter2}",
        "web: {token hunter2}",
        "web: tokens=hunter2",
        "password: hunter2",
        "web: {tokens: {admin: [hunter2]}}",
        "web: {tokens: {hunter2}}",
        "peers: {cloud: hunter2}",
        "peers: {cloud: {url: 'https://a.example', password: my,hunter2}}",
        "web: {tokens: {admin: '${TOKEN:-hunter2}'}}",
        "peers: {cloud: {url: 'https://a.example', token: [hunter2]}}",
        "peers: {cloud: {url: 'https://a.example', token: {hunter2: x, hunter2: y}}}",
        "peers: {cloud: {url: 'https://a.example', token: hunter2, token: hunter2}}",
        "peers: {cloud: {url: 'https://a.example', password: 'hunter2 ${UNSET}'}}",
        "peers: {cloud: {url: 'https://a.example', password:hunter2}}",
        "peers: {cloud: {url: 'https://a.example', password hunter2}}",
        "peers: {cloud: {url: 'https://a.example', pasword: hunter2}}",
        "peers: {cloud: {ae_title: A, host: a.example, token: hunter2}}",
        "peers: {cloud: {url: 'https://me:hunter2@a.example'}}",
        "peers: {cloud: {url: 'https://me:hunter2@${UNSET}'}}",
        "peers: {cloud: {url: 'https://${UNSET}/?key=hunter2'}}",
        "peers: {cloud: {ae_title: A, host: 'https://me:hunter2@a.example'}}",
        "peers: {cloud: {ae_title: A, host: 'me:hunter2@a.example'}}",
        "peers: ['https://me:hunter2@a.example']",
        "send_to: ['https://me:hunter2@a.example']",
        "dicom: {tls: {certificate: '${PARENCHYMA_TOKEN}'}}",
        "dicom: {tls: {certificate: '${file:token}'}}",
        "workers: ${file:token}",
        "workers: ${PARENCHYMA_TOKEN}",
        "send_to: ['${PARENCHYMA_TOKEN}']",
    ],
)
def test_no_message_repeats_a_secret(load, tmp_path, text):
    (tmp_path / "token").write_text(SECRET)
    with pytest.raises(ConfigError) as error:
        load(text)
    assert SECRET not in str(error.value)
