"""How much input is read. Each limit is well above real scans, and is checked before allocating."""

MAX_HEADER_BYTES = 64 * 2**20
MAX_MATRIX = 4096
MAX_SLICES = 10_000
MAX_DECODED_BYTES = 8 * 2**30


def why_too_large(slices: int, rows: int, columns: int) -> str | None:
    if max(rows, columns) > MAX_MATRIX:
        return f"Its matrix of {rows} × {columns} is past the limit of {MAX_MATRIX} × {MAX_MATRIX}."
    if slices > MAX_SLICES:
        return f"It spans {slices:,} slices, past the limit of {MAX_SLICES:,}."
    if (size := 2 * slices * rows * columns) > MAX_DECODED_BYTES:
        return f"Its pixels take {size / 2**30:.1f} GiB, past the limit of {MAX_DECODED_BYTES >> 30} GiB."
    return None
