"""Values that the config file takes from elsewhere: `${NAME}` and `${file:PATH}`."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import BaseModel, SecretStr, Tag, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from node.config.values import REFERENCE, Key, SettingError, no_such_key, without_credentials
from node.errors import ConfigError


class UnavailableError(Exception):
    """A reference leads to no value."""


def look_up(reference: str, beside: Path) -> str:
    name = reference[2:-1]
    if name.startswith("file:"):
        return _from_file(beside / os.path.expanduser(name.removeprefix("file:").strip()))  # noqa: PTH111
    if not re.fullmatch(r"\w+", name):  # taken as typed, it would make a token that anyone could guess
        raise UnavailableError("Write ${NAME} for an environment variable, or ${file:PATH} for a file.")
    if not os.environ.get(name):
        raise UnavailableError(f"The environment variable {name} is not set. Set it.")
    return os.environ[name]


def _from_file(path: Path) -> str:
    try:
        lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
    except OSError as error:
        raise UnavailableError(f"The file {path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise UnavailableError(f"The file {path} is not plain UTF-8 text. Save it as UTF-8.") from None
    if len(lines) != 1:
        raise UnavailableError(f"The file {path} must hold the value alone, on one line.")
    return lines[0]


# MERGED: What the settings' types say of each key: what lies under it, what it takes, and whether it is secret.  # noqa: E501


@dataclass(frozen=True)
class KeySchema:
    annotations: tuple[Any, ...]  # a key may be of any of these types; of none, if it is unknown
    description: str = ""

    @property
    def kinds(self) -> list[Any]:
        return [kind for annotation in self.annotations for kind, _ in _alternatives(annotation)]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(name for kind in self.kinds for name in _fields(kind)))

    @property
    def item(self) -> "KeySchema":
        """The shape of each item of a list, or of each value under names of the user's own."""
        items = [get_args(kind)[get_origin(kind) is dict] for kind in self.kinds if _is_container(kind)]
        return KeySchema(tuple(items), self.description)

    @property
    def takes(self) -> str:
        """The end of the sentence "It takes …"."""
        return f"the keys {', '.join(sorted(self.keys))}" if self.keys else self.description or "one value"

    @property
    def is_secret(self) -> bool:
        return SecretStr in self.kinds

    @property
    def holds_secret(self) -> bool:
        inner = [self.item, *map(self.under, self.keys)] if self.kinds else []
        return self.is_secret or any(shape.holds_secret for shape in inner)

    def under(self, part: str | int) -> "KeySchema":
        found = [fields[str(part)] for fields in map(_fields, self.kinds) if part in fields]
        if not found:
            is_named = any(get_origin(kind) is dict for kind in self.kinds)
            return self.item if is_named or isinstance(part, int) else KeySchema((), self.description)
        return KeySchema(tuple(each.annotation for each in found), _description(found[0]))

    def at(self, key: Key) -> "KeySchema":
        return self.under(key[0]).at(key[1:]) if key else self

    def follow(self, location: Key) -> tuple[Key, "KeySchema"]:
        """Return the key and the shape at a pydantic error's location, which also names unions' branches."""
        if not location:
            return (), self
        branches = [pair for annotation in self.annotations for pair in _alternatives(annotation)]
        if sum(kind is not NoneType for kind, _ in branches) > 1:
            tagged = tuple(kind for kind, tag in branches if tag == location[0])
            return KeySchema(tagged, self.description).follow(location[1:]) if tagged else ((), self)
        key, shape = self.under(location[0]).follow(location[1:])
        return (location[0], *key), shape


def _alternatives(annotation: Any, tag: str | None = None) -> Iterator[tuple[Any, str | None]]:
    """Yield each plain type that an annotation allows, with its tag in a union."""
    if get_origin(annotation) is Annotated:
        inner, *notes = get_args(annotation)
        yield from _alternatives(inner, next((note.tag for note in notes if isinstance(note, Tag)), tag))
    elif get_origin(annotation) in (Union, UnionType):
        for branch in get_args(annotation):
            yield from _alternatives(branch, tag)
    else:
        yield annotation, tag


def _description(setting: FieldInfo) -> str:
    """An optional value keeps its description inside the union."""
    branches = map(FieldInfo.from_annotation, get_args(setting.annotation))
    return setting.description or next((each.description for each in branches if each.description), "")


def _is_container(kind: Any) -> bool:
    return get_origin(kind) in (dict, tuple, list, frozenset)


def _fields(kind: Any) -> dict[str, FieldInfo]:
    return getattr(kind, "model_fields", {})


# MERGED: YAML into a settings model, with each mistake traced to its line.


Model = TypeVar("Model", bound=BaseModel)

MAX_DEPTH, MAX_VALUES = 16, 100_000  # a few aliases can stand for any number


def read_settings(
    path: Path,
    model: type[Model],
    check: Callable[[Model], Iterable[SettingError]] = lambda settings: (),
    *,
    instead: Mapping[str, object] | None = None,
    needs_secrets: bool = True,
) -> Model:
    """`check` finds mistakes that the model cannot. The keys of `instead` are not read from the file."""
    document, root, instead = (
        _Document(path, KeySchema((model,)), needs_secrets),
        _compose(path),
        instead or {},
    )
    root.value = [(name, value) for name, value in root.value if str(name.value) not in instead]
    values = {**document.read_mapping(root, ()), **instead}
    try:
        settings = model.model_validate(values, context=path.absolute().parent)
    except ValidationError as error:
        raise ConfigError("\n".join(dict.fromkeys(map(document.explain, error.errors())))) from None
    if mistakes := [document.at(mistake.key, str(mistake)) for mistake in check(settings)]:
        raise ConfigError("\n".join(mistakes))
    return settings


def _compose(path: Path) -> yaml.MappingNode:
    try:
        # Nodes keep each value as typed, so YAML cannot make a boolean or a number of NO, 0123 or 1e3.
        root: yaml.Node | None = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. `parenchyma init` writes a config file.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_explain_syntax(error)}") from None  # the cause quotes the line
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not plain UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} holds no `key: value` lines. `parenchyma init` writes a config file.")
    return root


def _explain_syntax(error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if r"'\t'" in str(error.problem):
        return f"line {line}: YAML allows no tab here. Use spaces."
    problem = re.sub(r" '!?\w[^']+'", "", str(error.problem))  # an alias or a tag may be an unquoted token
    if error.problem_mark and "\xa0" in str(error.problem_mark.buffer):
        problem += "; the file holds a no-break space"
    begun = error.context_mark.line + 1 if error.context_mark else line
    if begun != line:
        problem += f", in what begins on line {begun}"
    return (
        f"line {line}: not valid YAML ({problem}). "
        "Check the indentation and brackets, put a space after each colon, and put 'single quotes' around "
        "a value that holds ${...}, *, a backslash or other punctuation."
    )


@dataclass
class _Document:
    path: Path
    shape: KeySchema
    needs_secrets: bool
    lines: dict[Key, int] = field(default_factory=lambda: {(): 1})
    typed: dict[Key, str] = field(default_factory=dict)  # before references are filled in
    stand_ins: dict[Key, dict[str, str]] = field(default_factory=dict)  # for the texts that no message shows

    def read_mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, object]:
        return dict(self._read_entry(name, value, key) for name, value in node.value)

    def _read(self, node: yaml.Node, key: Key) -> object:
        self.lines.setdefault(key, node.start_mark.line + 1)
        if len(key) > MAX_DEPTH:
            raise ConfigError(self.at(key[:1], "It is nested too deeply. Remove the alias to itself."))
        if len(self.lines) > MAX_VALUES:
            raise ConfigError(self.at(key[:1], f"The file is past the limit of {MAX_VALUES:,} values."))
        if isinstance(node, yaml.MappingNode):
            return self.read_mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*key, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return self._read_value(node, key)

    def _read_entry(self, name: yaml.Node, value: yaml.Node, parent: Key) -> tuple[str, object]:
        if not isinstance(name, yaml.ScalarNode):
            raise ConfigError(self.at(parent, "It has brackets where a key belongs. Write `key: value`."))
        key = (*parent, name.value)
        first_line = self.lines.get(key)
        self.lines[key] = name.start_mark.line + 1
        if first_line:
            self.typed.pop(key, None)
            raise ConfigError(self.at(key, f"It is already set on line {first_line}. Keep one of the two."))
        return name.value, self._read(value, key)

    def _read_value(self, node: yaml.ScalarNode, key: Key) -> str | None:
        self.typed[key] = node.value
        if not node.value or (node.style is None and node.value in ("~", "null")):
            return None
        self.stand_ins[key] = {}
        value = REFERENCE.sub(lambda reference: self._fill(reference[0], key), node.value)
        shown = "…" if self.shape.at(key).is_secret else without_credentials(node.value)
        self.stand_ins[key][value] = shown
        return value

    def _fill(self, reference: str, key: Key) -> str:
        try:
            value = look_up(reference, self.path.parent)
        except UnavailableError as error:
            if self.needs_secrets or not self.shape.at(key).is_secret:
                raise ConfigError(self.at(key, str(error))) from None
            return reference
        self.stand_ins[key][value] = reference
        return value

    def explain(self, details: ErrorDetails) -> str:
        if details["type"] == "extra_forbidden":
            return self._explain_unknown(*self.shape.follow(details["loc"][:-1]), str(details["loc"][-1]))
        key, shape = self.shape.follow(details["loc"])
        if details["type"] == "missing":
            return self.at(key, f"It is missing. Add it: it takes {shape.takes}.")
        if details["type"] == "value_error":
            error = details["ctx"]["error"]
            return self.at(key + error.key if isinstance(error, SettingError) else key, str(error))
        return self.at(key, f"It takes {shape.takes}.")

    def _explain_unknown(self, parent: Key, shape: KeySchema, name: str) -> str:
        is_bare = self.typed.pop((*parent, name), None) == "" and not re.search(r"[:\s]", name)
        if is_bare and any(shape.under(key).is_secret for key in shape.keys):  # it may be the rest of one
            return self.at(parent, "A key has no value. Put 'single quotes' around a value with a comma.")
        return self.at((*parent, name), no_such_key(name, shape.keys))

    def at(self, key: Key, advice: str) -> str:
        line = next(self.lines[key[:depth]] for depth in range(len(key), -1, -1) if key[:depth] in self.lines)
        shape = self.shape.at(key)
        # The value of an unknown key, or one in the place of a group of keys, may be a misplaced secret.
        # No type describes a rule's conditions either, whose values may name a patient.
        is_shown = key in self.typed and shape.kinds and not shape.holds_secret
        value = f" is {without_credentials(self.typed[key])!r}" if is_shown else ""
        subject = f"{self._name(key)}{value}. " if key else ""
        return f"{self.path}, line {line}: {subject}{self._without_secrets(advice, key)}"

    def _name(self, key: Key) -> str:
        """To YAML `token:abc` is one key, and so the names of secrets may be secrets too."""
        name, shape = "", self.shape
        for part in key:
            if shape.is_secret or shape.item.is_secret:
                break
            shape = shape.under(part)
            if isinstance(part, int):
                name += f"[{part + 1}]"
            else:
                name += "." + re.split("[:=]" if shape.kinds else r"[:=\s]", part)[0]
        return name.removeprefix(".")

    def _without_secrets(self, advice: str, key: Key) -> str:
        within = [texts for inner, texts in self.stand_ins.items() if inner[: len(key)] == key]
        hidden = [(text.strip(), shown) for texts in within for text, shown in texts.items() if text != shown]
        for text, shown in sorted(hidden, key=lambda pair: -len(pair[0])):
            advice = advice.replace(repr(text), repr(shown))
            advice = shown.join(re.split(rf"(?<!\w){re.escape(text)}(?!\w)", advice)) if text else advice
        return advice
