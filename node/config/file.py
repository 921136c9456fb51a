"""Reads a YAML file into a pydantic model. Each error names its line, and none shows a secret."""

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

from node.config.values import REFERENCE, Key, SettingError, did_you_mean
from node.errors import ConfigError

M = TypeVar("M", bound=BaseModel)

MAX_DEPTH, MAX_VALUES = 16, 100_000  # a few YAML aliases can expand to any number of values


def read_settings(
    path: Path,
    model: type[M],
    check: Callable[[M], Iterable[SettingError]] = lambda settings: (),
    *,
    overrides: Mapping[str, object] | None = None,
    needs_secrets: bool = True,
) -> M:
    """Read and validate the file. `check` finds the errors that the model's own validators cannot.

    The keys in `overrides` are not read. Without `needs_secrets`, an unavailable secret stays as `${…}`.
    """
    reader, root, overrides = _Reader(path, KeySchema((model,)), needs_secrets), _parse(path), overrides or {}
    root.value = [(name, value) for name, value in root.value if str(name.value) not in overrides]
    values = {**reader.read_mapping(root, ()), **overrides}
    try:
        settings = model.model_validate(values, context=path.absolute().parent)
    except ValidationError as error:
        raise ConfigError("\n".join(dict.fromkeys(map(reader.explain, error.errors())))) from None
    if messages := [reader.message(error.key, str(error)) for error in check(settings)]:
        raise ConfigError("\n".join(messages))
    return settings


def _parse(path: Path) -> yaml.MappingNode:
    try:
        # Nodes keep each value as text, so YAML cannot turn NO, 0123 or 1e3 into a boolean or a number.
        root: yaml.Node | None = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. `parenchyma init` writes a config file.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_explain_syntax_error(error)}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not plain UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} has no `key: value` lines. `parenchyma init` writes a config file.")
    return root


def _explain_syntax_error(error: yaml.MarkedYAMLError) -> str:
    """Give only the position of the error, because PyYAML's own message may quote a secret."""
    mark, start = error.problem_mark, error.context_mark
    assert mark
    text = mark.buffer or ""
    if text.startswith("\t", mark.pointer):
        return f"line {mark.line + 1}: YAML allows no tab here. Use spaces."
    origin = f", in an entry that starts on line {start.line + 1}" if start and start.line < mark.line else ""
    hint = "The file contains a no-break space. " if "\xa0" in text else ""
    if isinstance(error, yaml.composer.ComposerError):
        hint += "Found a second YAML document, or an alias that is undefined or defined twice. "
    return (
        f"line {mark.line + 1}: not valid YAML at column {mark.column + 1}{origin}. {hint}"
        "Check the indentation and brackets, put a space after each colon, and put 'single quotes' around "
        "a value that contains ${...}, *, a backslash or other punctuation."
    )


@dataclass(frozen=True)
class KeySchema:
    """What the type annotations say about one key: its subkeys, its description, and whether it is secret."""

    annotations: tuple[Any, ...]  # empty for an unknown key
    description: str = ""

    @property
    def types(self) -> list[Any]:
        return [type_ for annotation in self.annotations for type_, _ in _union_members(annotation)]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(name for type_ in self.types for name in _fields(type_)))

    @property
    def item(self) -> "KeySchema":
        """The schema of a list's items, or of the values of a mapping such as `peers`."""
        items = [get_args(t)[get_origin(t) is dict] for t in self.types if get_origin(t) in (dict, tuple)]
        return KeySchema(tuple(items), self.description)

    @property
    def expected(self) -> str:
        return f"the keys {', '.join(sorted(self.keys))}" if self.keys else self.description or "one value"

    @property
    def is_secret(self) -> bool:
        return SecretStr in self.types

    @property
    def contains_secret(self) -> bool:
        children = [self.item, *map(self.child, self.keys)] if self.types else []
        return self.is_secret or any(child.contains_secret for child in children)

    def child(self, part: str | int) -> "KeySchema":
        if found := [fields[str(part)] for fields in map(_fields, self.types) if part in fields]:
            return KeySchema(tuple(each.annotation for each in found), _description(found[0]))
        is_mapping = any(get_origin(type_) is dict for type_ in self.types)
        return self.item if is_mapping or isinstance(part, int) else KeySchema((), self.description)

    def at(self, key: Key) -> "KeySchema":
        return self.child(key[0]).at(key[1:]) if key else self

    def locate(self, location: Key) -> tuple[Key, "KeySchema"]:
        """Return the key and the schema at a pydantic error's `loc`, which also names union members."""
        if not location:
            return (), self
        members = [pair for annotation in self.annotations for pair in _union_members(annotation)]
        if sum(type_ is not NoneType for type_, _ in members) > 1:
            tagged = tuple(type_ for type_, tag in members if tag == location[0])
            return KeySchema(tagged, self.description).locate(location[1:]) if tagged else ((), self)
        key, schema = self.child(location[0]).locate(location[1:])
        return (location[0], *key), schema


def _union_members(annotation: Any, tag: str | None = None) -> Iterator[tuple[Any, str | None]]:
    """Yield each plain type that an annotation allows, with its discriminator tag."""
    if get_origin(annotation) is Annotated:
        inner, *notes = get_args(annotation)
        yield from _union_members(inner, next((note.tag for note in notes if isinstance(note, Tag)), tag))
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _union_members(member, tag)
    else:
        yield annotation, tag


def _description(setting: FieldInfo) -> str:
    """The description of an optional setting is on a member of its union."""
    members = map(FieldInfo.from_annotation, get_args(setting.annotation))
    return setting.description or next((each.description for each in members if each.description), "")


def _fields(type_: Any) -> dict[str, FieldInfo]:
    return getattr(type_, "model_fields", {})


@dataclass
class _Reader:
    """Turns YAML nodes into plain values, and records what the error messages need."""

    path: Path
    schema: KeySchema
    needs_secrets: bool
    lines: dict[Key, int] = field(default_factory=lambda: {(): 1})
    raw_values: dict[Key, str] = field(default_factory=dict)  # before references are resolved
    redactions: dict[Key, dict[str, str]] = field(default_factory=dict)  # secret text: what to show instead

    def read_mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, object]:
        return dict(self._read_entry(name, value, key) for name, value in node.value)

    def _read_entry(self, name: yaml.Node, value: yaml.Node, parent: Key) -> tuple[str, object]:
        if not isinstance(name, yaml.ScalarNode):
            raise ConfigError(self.message(parent, "Found brackets in place of a key. Write `key: value`."))
        key = (*parent, name.value)
        first_line = self.lines.get(key)
        self.lines[key] = name.start_mark.line + 1
        if first_line:
            self.raw_values.pop(key, None)
            raise ConfigError(self.message(key, f"It is already set on line {first_line}. Remove one."))
        return name.value, self._read(value, key)

    def _read(self, node: yaml.Node, key: Key) -> object:
        self.lines.setdefault(key, node.start_mark.line + 1)
        if len(key) > MAX_DEPTH:
            raise ConfigError(self.message(key[:1], "It is nested too deeply. Remove any alias to itself."))
        if len(self.lines) > MAX_VALUES:
            raise ConfigError(self.message(key[:1], f"The file exceeds the limit of {MAX_VALUES:,} values."))
        if isinstance(node, yaml.MappingNode):
            return self.read_mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*key, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        self.raw_values[key] = node.value
        if not node.value or (node.style is None and node.value in ("~", "null")):
            return None
        self.redactions[key] = {}
        value = REFERENCE.sub(lambda reference: self._resolve(reference[0], key), node.value)
        self.redactions[key][value] = "…" if self.schema.at(key).is_secret else _redact_url(node.value)
        return value

    def _resolve(self, reference: str, key: Key) -> str:
        try:
            value = _read_reference(reference[2:-1], self.path.parent)
        except LookupError as error:
            if self.needs_secrets or not self.schema.at(key).is_secret:
                raise ConfigError(self.message(key, str(error))) from None
            return reference
        self.redactions[key][value] = reference
        return value

    def explain(self, details: ErrorDetails) -> str:
        if details["type"] == "extra_forbidden":
            return self._explain_unknown(*self.schema.locate(details["loc"][:-1]), str(details["loc"][-1]))
        key, schema = self.schema.locate(details["loc"])
        if details["type"] == "missing":
            return self.message(key, f"This key is missing. Expected {schema.expected}.")
        if details["type"] == "value_error":
            error = details["ctx"]["error"]
            return self.message(key + error.key if isinstance(error, SettingError) else key, str(error))
        return self.message(key, f"Expected {schema.expected}.")

    def _explain_unknown(self, parent: Key, schema: KeySchema, name: str) -> str:
        key = (*parent, name)
        has_no_value = self.raw_values.pop(key, None) == "" and not re.search(r"[:\s]", name)
        # In `{password: a,b}`, YAML reads b as a key, and so the key's name must not be shown.
        if has_no_value and any(schema.child(known).is_secret for known in schema.keys):
            return self.message(parent, "A key has no value. Put 'single quotes' around a value with commas.")
        if ":" in name:
            return self.message(key, "Put a space after the colon.")
        advice = did_you_mean(name, schema.keys) or f"The keys here are {', '.join(schema.keys)}."
        return self.message(key, f"There is no such key. {advice}")

    def message(self, key: Key, advice: str) -> str:
        """Return "FILE, line N: KEY is 'VALUE'. ADVICE", without any part that may be secret."""
        line = next(self.lines[key[:depth]] for depth in range(len(key), -1, -1) if key[:depth] in self.lines)
        schema = self.schema.at(key)
        # The value of an unknown key, or a value in place of a group of keys, may be a misplaced secret.
        # A rule's conditions have no schema either, which hides values that may name a patient.
        is_shown = key in self.raw_values and schema.types and not schema.contains_secret
        value = f" is {_redact_url(self.raw_values[key])!r}" if is_shown else ""
        subject = f"{self._dotted_name(key)}{value}. " if key else ""
        return f"{self.path}, line {line}: {subject}{self._redact(advice, key)}"

    def _dotted_name(self, key: Key) -> str:
        """Cut each name where a secret could begin, because YAML reads `token:abc` as one key."""
        name, schema = "", self.schema
        for part in key:
            if schema.is_secret or schema.item.is_secret:
                break
            schema = schema.child(part)
            if isinstance(part, int):
                name += f"[{part + 1}]"
            else:
                name += "." + re.split("[:=]" if schema.types else r"[:=\s]", part)[0]
        return name.removeprefix(".")

    def _redact(self, advice: str, key: Key) -> str:
        within = [texts for inner, texts in self.redactions.items() if inner[: len(key)] == key]
        hidden = [(text.strip(), shown) for texts in within for text, shown in texts.items() if text != shown]
        for text, shown in sorted(hidden, key=lambda pair: -len(pair[0])):
            advice = advice.replace(repr(text), repr(shown))
            advice = shown.join(re.split(rf"(?<!\w){re.escape(text)}(?!\w)", advice)) if text else advice
        return advice


def _redact_url(value: str) -> str:
    """Remove a URL's user, password and query, even if the URL is malformed."""
    if "@" in value and ":" in value:
        scheme = re.match(r"\w+://", value)
        value = f"{scheme[0] if scheme else ''}…@{value.rpartition('@')[2]}"
    address, _, query = value.partition("?")
    return f"{address}?…" if query and ("=" in query or "://" in address) else value


def _read_reference(name: str, folder: Path) -> str:
    """Return the value of `${name}`, or raise `LookupError` with advice."""
    if name.startswith("file:"):
        return _read_one_line(folder / os.path.expanduser(name.removeprefix("file:").strip()))  # noqa: PTH111
    if not re.fullmatch(r"\w+", name):  # used literally, a mistyped reference would be a guessable token
        raise LookupError("Write ${NAME} for an environment variable, or ${file:PATH} for a file.")
    if not os.environ.get(name):
        raise LookupError(f"The environment variable {name} is not set. Set it.")
    return os.environ[name]


def _read_one_line(path: Path) -> str:
    try:
        lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
    except OSError as error:
        raise LookupError(f"The file {path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise LookupError(f"The file {path} is not plain UTF-8 text. Save it as UTF-8.") from None
    if len(lines) != 1:
        raise LookupError(f"The file {path} must contain only the value, on one line.")
    return lines[0]
