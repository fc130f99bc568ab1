"""Writes quantities for people."""

_BYTES = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def byte_unit(size: float) -> tuple[int, str]:
    """The largest unit of which there are at least two, in bytes and by name."""
    units = [(1, "bytes"), *((1024**power, name) for power, name in enumerate(_BYTES, 1))]
    return max((unit for unit in units if 2 * unit[0] <= size), default=units[0])


def time_unit(amount: float, unit: str) -> tuple[float, str]:
    if unit != "seconds":
        return 1, unit
    return (1, "s") if amount >= 1 else (1e-3, "ms") if amount >= 1e-3 else (1e-6, "µs")


def format_bytes(size: float) -> str:
    scale, name = byte_unit(size)
    return f"{size / scale:,.{0 if scale == 1 else 1}f} {name}"


def format_time(amount: float, unit: str) -> str:
    scale, name = time_unit(amount, unit)
    return f"{amount / scale:,.{2 if unit == 'seconds' else 0}f} {name}"


def printable(text: str, limit: int = 240) -> str:
    """XML has no way to hold control characters, nor UTF-8 the surrogates of a file's name."""
    shown = "".join(
        c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text[:limit]
    )
    return shown + "…" * (len(text) > limit)
