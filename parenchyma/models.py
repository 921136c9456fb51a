"""Installs models in the site's store, from a folder or from Hugging Face. A running node never does this."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from analyzers.models.card import MAX_NAME_LENGTH, Card
from analyzers.models.inference import load_network
from analyzers.models.store import (
    CARD,
    WEIGHTS,
    ModelError,
    known_models,
    read_card,
    store_folder,
    without_foreign_validation,
)
from parenchyma.training.model_folder import check_name, read_roster, write_card, write_roster

HUB_PREFIX = "hf:"
MAX_DOWNLOAD_MB = {CARD: 1, WEIGHTS: 1024}


def add_model(source: str, name: str | None = None) -> tuple[Path, bool]:
    """Install a folder or `hf:OWNER/NAME[@REVISION]`.

    Return the installed folder, and whether a validation from another site was dropped from the card.
    """
    with _local_folder(source) as folder:
        original = read_card(folder)
        card = without_foreign_validation(original)
        installed = install(folder, card if name is None else card.model_copy(update={"name": name}))
    return installed, card != original


def install(source: Path, card: Card) -> Path:
    """Atomically install a folder's weights and roster with the given card, and return the new folder."""
    check_name(card.name)
    if card.name.lower() in _names_in_use():
        raise ModelError(f"A model named {card.name} is already installed. Choose another name with --name.")
    load_network(source, card)  # checks the weights
    store_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".adding-", dir=store_folder()) as scratch:
        copy = Path(scratch, "model")
        write_card(copy, card)
        shutil.copyfile(source / WEIGHTS, copy / WEIGHTS)
        if roster := read_roster(source):
            write_roster(copy, roster)
        return copy.rename(store_folder() / card.name)  # fails if another model took the name meanwhile


def unused_name(stem: str, suffix: str) -> str:
    """Return the first of `stem-suffix`, `stem-suffix-2` and so on that no model has."""
    in_use = _names_in_use()
    endings = (f"-{suffix}" + f"-{number}" * (number > 1) for number in range(1, len(in_use) + 2))
    names = (stem[: MAX_NAME_LENGTH - len(ending)] + ending for ending in endings)
    return next(name for name in names if name.lower() not in in_use)


def _names_in_use() -> set[str]:
    return {name.lower() for name in (*known_models(), *(path.name for path in store_folder().glob("*")))}


@contextmanager
def _local_folder(source: str) -> Iterator[Path]:
    if source.startswith(HUB_PREFIX):
        with tempfile.TemporaryDirectory() as scratch:
            _download_model(source.removeprefix(HUB_PREFIX), Path(scratch))
            yield Path(scratch)
    elif Path(source).is_dir():
        yield Path(source)
    else:
        raise ModelError(f"There is no folder {source}. For Hugging Face, write {HUB_PREFIX}OWNER/NAME.")


def _download_model(address: str, folder: Path) -> None:
    """Download the card and the weights from one commit, and no other file."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # huggingface_hub reads this on import
    repository, _, revision = address.partition("@")
    commit = _download_file(repository, revision or "main", CARD, folder)
    read_card(folder)  # fail on a bad card before downloading the weights
    _download_file(repository, commit, WEIGHTS, folder)


def _download_file(repository: str, revision: str, name: str, folder: Path) -> str:
    """Return the commit that the file came from."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    with _translate_hub_errors(repository, revision, name):
        metadata = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    if (metadata.size or 0) > MAX_DOWNLOAD_MB[name] * 2**20:
        raise ModelError(f"The {name} of {repository} is over the limit of {MAX_DOWNLOAD_MB[name]} MB.")
    commit = metadata.commit_hash or revision
    with _translate_hub_errors(repository, commit, name):
        hf_hub_download(repository, name, revision=commit, local_dir=folder)
    return commit


@contextmanager
def _translate_hub_errors(repository: str, revision: str, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(f"Write hf:OWNER/NAME, or hf:OWNER/NAME@REVISION. {error}") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"The repository {repository} was not found. If it is private, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repository} has no branch, tag or commit {revision}.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{repository} has no {name}, so it is not a Parenchyma model.") from error
    except Exception as error:  # also the errors of its HTTP client, which differs between its versions
        raise ModelError(
            f"{repository} could not be downloaded ({error}). Behind a proxy, check HTTPS_PROXY. "
            f"Or download {CARD} and {WEIGHTS} on another machine, and add their folder."
        ) from error
