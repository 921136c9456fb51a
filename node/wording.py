"""Words that the terminal, the console and a study's timeline share."""


# MERGED: A number with its noun.


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
