"""MERGED: say what this module is for."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from analyzers.models.card import LONGEST_NAME, Card
from analyzers.models.store import (
    CARD,
    WEIGHTS,
    ModelError,
    known_models,
    read_card,
    store_folder,
    without_foreign_validation,
)
from parenchyma.training.model_folder import check_name, write_card


def _taken_names() -> Iterator[str]:
    return map(str.lower, [*known_models(), *(path.name for path in store_folder().glob("*"))])


def check_name_is_free(name: str) -> None:
    check_name(name)
    if name.lower() in _taken_names():
        raise ModelError(f"A model named {name} is already installed. Give this one another with --name.")


def install(source: Path, card: Card) -> Path:
    """Install a folder's weights and roster under the given card."""
    from analyzers.models.inference import load_network  # torch is slow to import
    from parenchyma.training.model_folder import read_roster, write_roster

    check_name_is_free(card.name)
    load_network(source, card)
    store_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".adding-", dir=store_folder()) as scratch:
        copy = Path(scratch, "model")
        write_card(copy, card)
        shutil.copyfile(source / WEIGHTS, copy / WEIGHTS)
        if roster := read_roster(source):
            write_roster(copy, roster)
        return copy.rename(store_folder() / card.name)  # which fails if a model has taken the name meanwhile


def add_model(source: Path, name: str | None = None) -> Path:
    """Install a copy of a model's folder, whole or not at all, and return the copy."""
    card = without_foreign_validation(read_card(source))
    return install(source, card.model_copy(update={"name": card.name if name is None else name}))


def free_name(stem: str, suffix: str) -> str:
    """Return `stem-suffix`, or else the first that is free of `stem-suffix-2` and on."""
    taken = set(_taken_names())
    endings = (f"-{suffix}" + f"-{number}" * (number > 1) for number in range(1, len(taken) + 2))
    names = (stem[: LONGEST_NAME - len(ending)] + ending for ending in endings)
    return next(name for name in names if name.lower() not in taken)


# MERGED: Fetching a model from Hugging Face. Only `parenchyma models add` does this, never a running node.


PREFIX = "hf:"
MOST_MB = {CARD: 1, WEIGHTS: 1024}


def fetch_model(address: str, folder: Path) -> None:
    """Put the card and weights of `hf:OWNER/NAME[@REVISION]`, and nothing else, into a folder."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read as the library is imported
    repository, _, revision = address.removeprefix(PREFIX).partition("@")
    commit = _fetch(repository, revision or "main", CARD, folder)
    read_card(folder)  # before any time goes into the weights
    _fetch(repository, commit, WEIGHTS, folder)


def _fetch(repository: str, revision: str, name: str, folder: Path) -> str:
    """Download one file, and return the commit that it came from."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    with _explained(repository, revision, name):
        found = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    if (found.size or 0) > MOST_MB[name] * 2**20:
        raise ModelError(f"The {name} of {repository} is over {MOST_MB[name]} MB, which no model's is.")
    commit = found.commit_hash or revision
    with _explained(repository, commit, name):
        hf_hub_download(repository, name, revision=commit, local_dir=folder)
    return commit


@contextmanager
def _explained(repository: str, revision: str, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(f"Write {PREFIX}OWNER/NAME, or {PREFIX}OWNER/NAME@REVISION. {error}") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"No repository {repository} is open to you. For a private one, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repository} has no branch, tag or commit {revision}.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{repository} has no {name}, so it is not a Parenchyma model.") from error
    except Exception as error:  # the library lets its HTTP client's errors through, and changes its client
        raise ModelError(
            f"{repository} could not be fetched ({error}). Fetch {CARD} and {WEIGHTS} on another machine, "
            "and add their folder."
        ) from error
