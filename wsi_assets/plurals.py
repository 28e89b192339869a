"""Words that agree with a count."""


def agreeing(count: int, one: str, several: str) -> str:
    return one if count == 1 else several


def counted(count: int, one: str, several: str | None = None) -> str:
    """Write `1 slide` or `2 slides`. Give `several` for an irregular noun, or where a verb must agree too."""
    regular = one + ("es" if one.endswith(("s", "x", "tch")) else "s")
    return f"{count:,} {agreeing(count, one, several or regular)}"
