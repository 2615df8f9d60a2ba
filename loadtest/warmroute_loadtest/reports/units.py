"""Numbers as people read them. What is unknown is a dash."""


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def count(value: float | None) -> str:
    if value is None:
        return "-"
    if 1000 <= value < 10_000 and value % 100:
        return f"{value:,.0f}"
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    if value < 0.9995:
        return f"{value * 1000:.3g} ms"
    return f"{value:.3g} s" if value < 99 else f"{value:,.0f} s"


def duration(value: float) -> str:
    return f"{value / 60:,.0f} minutes" if value >= 120 else f"{value:.0f} s"


def printable(text: str) -> str:
    """A name must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def place(field: str, offset: int | None) -> str:
    return field if offset is None else f"{field}, near character {offset:,}"
