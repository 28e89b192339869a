"""Which of two classes is the finding, and so the one that sensitivity refers to."""

import re

_NEGATIONS = ("non", "not", "no", "un")
_ABSENT = re.compile(
    r"wt|wild(type)?|normal(tissue)?|benign|healthy|controls?|neg(ative)?|-|no|false|0|00|absent|none|low(grade)?"
    r"|intact|retained|mss|msil(ow)?|pmmr|mmrp|hrp|proficient|alive|living"
)
_PRESENT = re.compile(
    r"mut(ant|ated|ation)?|altered|amp(lified)?|(co)?del(eted|etion)?|loss|lost|methylated|fusion|rearranged"
    r"|tumou?r(tissue)?|cancer|malignant|metasta(sis|tic)|abnormal|pos(itive)?|\+|yes|true|present|high(grade)?"
    r"|msi(h|high)?|dmmr|mmrd|hrd|deficient|dead|deceased"
)


def positive_of(first: str, second: str) -> str | None:
    """Return the mutant beside a wildtype, or the tumour beside normal tissue. Of two subtypes, neither is positive."""
    words = [re.findall(r"[^\W_]+|\+|-$", name.casefold()) for name in (first, second)]
    whole = ["".join(own) for own in words]
    for name, own, other in ((first, *whole), (second, *reversed(whole))):
        if other in {negation + own for negation in _NEGATIONS}:
            return name
    unshared = ["".join(word for word in own if not all(word in one for one in words)) for own in words]
    stem = re.match(r"(.*).* \1", " ".join(whole))  # As in IDHmut and IDHwt.
    endings = [own.removeprefix(stem[1] if stem else "") for own in whole]
    for one, other in (whole, unshared, endings):
        if lead := _sign(one) - _sign(other):
            return first if lead > 0 else second
    return None


def _sign(name: str) -> int:
    return bool(_PRESENT.fullmatch(name)) - bool(_ABSENT.fullmatch(name))
