"""An index of every suffix of each study's patient names, patient IDs and accession number.

Any part of a text is the start of one of its suffixes, so an ordinary index finds it, on both databases.
A name is indexed as " family^ given middle" and a number as "=number", so a pattern can also ask for the
start of a word, of the given name or of a number.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from unicodedata import combining, east_asian_width, normalize

from sqlalchemy import delete, false, insert, or_, select, true, union_all

from node.ledger.database import Transaction
from node.ledger.matching import Clause, WildcardMatch
from node.ledger.tables import PatientRow, SearchTermRow, StudyRow

MAX_INDEXED_MATCHES = 500
MAX_NAME_WORDS = 6
MAX_TEXT_LENGTH = 256  # longer than DICOM allows. The suffixes grow with the square of the length
# Apostrophes of any shape are dropped. Unicode does not decompose these letters.
_SPELLINGS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th"}
    | dict.fromkeys("'`\u2018\u2019\u02bb\u02bc", "")
)
_WORD = re.compile(r"[^\s^,=.・\-\u2010-\u2014]+")


def terms_of(names: Iterable[str], numbers: Iterable[str]) -> set[str]:
    """Changing this needs a migration that fills the index again."""
    texts = [*(form for name in names for form in _name_forms(name)), *map(_number_form, numbers)]
    return {text[start:] for text in texts for start in range(len(text.rstrip("^=")))}


def update(ledger: Transaction, study: StudyRow) -> None:
    patients = ledger.scalars(select(PatientRow).filter_by(study_id=study.id)).all()
    terms = terms_of((p.name for p in patients), (study.accession_number, *(p.patient_id for p in patients)))
    if terms != set(ledger.scalars(select(SearchTermRow.term).filter_by(study_id=study.id))):
        ledger.execute(delete(SearchTermRow).filter_by(study_id=study.id))
        if terms:
            ledger.execute(insert(SearchTermRow), [{"study_id": study.id, "term": term} for term in terms])


def typed_clause(ledger: Transaction, text: str) -> Clause:
    """Match what a person typed: the start of a name or a number, any part after a `*`, or a study UID."""
    names, numbers = _name_patterns(text), {_number_form(text)} - {"="}
    if text.startswith("*"):
        clauses = [_starts_with(part) for part in sorted({each.lstrip(" =*") for each in (*names, *numbers)})]
    else:
        in_family_name = _starts_with("*^")
        clauses = [*(_starts_with(name) & in_family_name for name in names), *map(_starts_with, numbers)]
    if (few := _few_studies(ledger, clauses)) is not None:
        return StudyRow.id.in_([*few, *ledger.scalars(select(StudyRow.id).filter_by(uid=text))])
    # With many matches, testing the newest studies is faster. Given EXISTS, PostgreSQL would list them all.
    of_study = select(SearchTermRow.study_id).where(SearchTermRow.study_id == StudyRow.id).limit(1)
    return or_(false(), *(of_study.where(clause).scalar_subquery().is_not(None) for clause in clauses))


def candidates_clause(ledger: Transaction, patterns: Iterable[str]) -> Clause:
    """If few studies could match any of these DICOM patterns, list them. The caller still tests each."""
    words = (_WORD.findall(re.sub(r"[*?]", " ", _fold(pattern))) for pattern in patterns)
    few = _few_studies(ledger, [_starts_with(max(each, key=len, default="")) for each in words])
    return true() if few is None else StudyRow.id.in_(few)


def _few_studies(ledger: Transaction, clauses: Sequence[Clause]) -> Sequence[int] | None:
    found = [select(SearchTermRow.study_id).where(clause) for clause in clauses]
    ids = ledger.scalars(union_all(*found).limit(MAX_INDEXED_MATCHES + 1)).all() if found else []
    return ids if len(ids) <= MAX_INDEXED_MATCHES else None


def _starts_with(pattern: str) -> Clause:
    return WildcardMatch((f"{pattern}*",)).clause(SearchTermRow.term)


def _fold(text: str) -> str:
    """Remove case, accents and differences of Unicode form."""
    letters = normalize("NFKD", normalize("NFKD", text[:MAX_TEXT_LENGTH]).casefold())
    return "".join(each for each in letters if not combining(each)).translate(_SPELLINGS)[:MAX_TEXT_LENGTH]


def _number_form(number: str) -> str:
    return "=" + "".join(_fold(number).split())


def _name_forms(name: str) -> Iterator[str]:
    for group in _fold(name).split("="):  # alphabetic, ideographic and phonetic
        family, *given = re.split(r"[\^,]" if re.search(r"[\^,]", group) else " ", group, maxsplit=1)
        yield "^".join(
            "".join(f" {word}" for word in _WORD.findall(part)) for part in (family, "".join(given))
        )
        if any(east_asian_width(each) == "W" for each in group):  # such names are written without spaces
            yield f" {''.join(_WORD.findall(group))}^"


def _name_patterns(text: str) -> list[str]:
    """A comma ends the family name. Without one, the family name may start at any of the words."""
    group = _fold(text).lstrip("=").partition("=")[0]
    parts = re.split(r"[\^,]", group, maxsplit=1)
    words, *given = ([f" {word}*" for word in _WORD.findall(part)[:MAX_NAME_WORDS]] for part in parts)
    if given and given[0]:
        return ["".join([*words, "^", *given[0]])]
    return ["".join(words[first:] + words[:first]) for first in range(len(words))]
