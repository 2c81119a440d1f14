"""The kinds of score that are compared, and their values as people write them."""

import math
import re
import unicodedata
from typing import NamedTuple

NOMINAL, ORDINAL, CONTINUOUS = SCALES = ("nominal", "ordinal", "continuous")
UNNAMED = "score"
COUNT, DENSITY = "lymphocytes", "lymphocytes_per_mm2"
OPEN = "open"
"""Of a heading such as `CD8` or a manifest's `label`, under which lymphocytes' whole numbers are counts."""


class Measure(NamedTuple):
    title: str
    scale: str
    levels: dict[float, str] | None = None
    """Each class's name by its code."""
    most: float = 0
    positive_from: float | None = None


def _numbered(*codes: int) -> dict[float, str]:
    return {code: str(code) for code in codes}


MEASURES = {
    "allred": Measure("Allred", ORDINAL, _numbered(0, *range(2, 9)), positive_from=3),
    "allred_proportion": Measure("Allred proportion", ORDINAL, _numbered(*range(6))),
    "allred_intensity": Measure("Allred intensity", ORDINAL, _numbered(*range(4))),
    "percent_positive": Measure("percent positive", CONTINUOUS, most=100),
    "h_score": Measure("H-score", CONTINUOUS, most=300),
    "status": Measure("status", ORDINAL, {0: "negative", 1: "low positive", 2: "positive"}, positive_from=1),
    "ki67_status": Measure("status", ORDINAL, {0: "low", 1: "intermediate", 2: "high"}, positive_from=2),
    "her2_score": Measure("HER2 score", ORDINAL, {0: "0", 1: "1+", 2: "2+", 3: "3+"}, positive_from=3),
    "her2_status": Measure("HER2 status", ORDINAL, {0: "negative", 1: "equivocal", 2: "positive"}, positive_from=2),
    "her2_category": Measure("HER2 category", ORDINAL, {0: "zero", 1: "low", 2: "positive"}, positive_from=2),
    "tils": Measure("TILs", CONTINUOUS, most=100),
    COUNT: Measure("count", CONTINUOUS, most=math.inf),
    DENSITY: Measure("per mm²", CONTINUOUS, most=math.inf),
}

_MISSING = re.compile(
    r"|[-–—.?]+|#?n[/.]?[ad]\.?|nan|null|missing|not (done|available|applicable|assessable|evaluable|scored)"
)
_SPELLINGS = {
    **dict.fromkeys(("neg", "negativ", "-ve"), "negative"),
    **dict.fromkeys(("pos", "positiv", "+ve", "+"), "positive"),
    **dict.fromkeys(("low pos", "low-positive", "low_positive", "positive (low)"), "low positive"),
}
_INTENSITIES = {"none": 0, "weak": 1, "moderate": 2, "intermediate": 2, "strong": 3, "++": 2, "+++": 3}
_NUMBER = r"(\d{1,9}(?:\.\d{1,30})?|\.\d{1,30})"
_WIDEST_OPEN_RANGE = 25
_HER2_WORDS = {
    # The scores that each goes with. A 2+ is called negative, low or positive once ISH is done.
    r"[fscd]?ish( (pos(itive)?|neg(ative)?|pending))?|(not |non ?)?amplified": {0, 1, 2, 3},
    r"ultra ?low|null|zero": {0},
    r"low": {1, 2},
    r"equivocal|borderline": {2},
    r"neg(ative)?": {0, 1, 2},
    r"pos(itive)?": {2, 3},
}


def status_of(marker: str) -> str:
    return f"{marker}_status" if marker in ("ki67", "her2") else "status"


def tidy(text: str) -> str | None:
    """One spelling of a cell; None if it says that there is no reading."""
    text = " ".join(unicodedata.normalize("NFKC", text).lstrip("'=").casefold().split())
    if _MISSING.fullmatch(text):
        return None
    return _SPELLINGS.get(text.rstrip("."), re.sub(r"(?<=\d),(?=\d)", ".", text))


def number_in(text: str) -> float | None:
    return float(text) if re.fullmatch(rf"-?{_NUMBER}(e[-+]?\d{{1,2}})?", text) else None


def is_approximate(measure: str, text: str) -> bool:
    is_range = MEASURES[measure].scale == CONTINUOUS and number_in(text.rstrip("% ")) is None
    return is_range or (text == "negative" and measure == "allred")


def _amount(text: str, most: float) -> float:
    """A range stands for its middle."""
    text = text.replace(" ", "").replace("%", "" if most == 100 else "%").removesuffix(f"/{most:g}")
    if (number := number_in(text)) is not None:
        low = high = number
    elif ends := re.fullmatch(rf"{_NUMBER}(?:[-–—]|to){_NUMBER}", text):
        low, high = map(float, ends.groups())
    elif end := re.fullmatch(rf"([<≤>≥~])=?{_NUMBER}", text):
        low, high = (0 if end[1] in "<≤" else float(end[2])), (most if end[1] in ">≥" else float(end[2]))
        if high - low > _WIDEST_OPEN_RANGE:
            raise ValueError("it could be any of too wide a range: write a number, or leave it blank")
    else:
        raise ValueError("it is not a number or a range")
    if not 0 <= low <= high <= most:
        raise ValueError(f"it must lie from 0 to {most:g}" if math.isfinite(most) else "it must be 0 or more")
    return (low + high) / 2


def _allred(text: str) -> dict[str, float]:
    text = re.sub(r"\s|/8\b", "", text)
    if not (written := re.fullmatch(r"(?:(\d)[(=])?(\d)\+(\d)\)?(?:=(\d))?", text)):
        total = _code("allred", text)
        return {"allred": total} | ({} if total else {"allred_proportion": 0, "allred_intensity": 0})
    proportion, intensity = int(written[2]), int(written[3])
    total = allred_from(proportion, intensity)
    if any(stated and int(stated) != total for stated in (written[1], written[4])):
        raise ValueError("its parts do not add up")
    return {"allred": total, "allred_proportion": proportion, "allred_intensity": intensity}


def allred_from(proportion: float, intensity: float) -> float:
    if proportion > 5 or intensity > 3 or (proportion == 0) != (intensity == 0):
        raise ValueError("Allred is 0+0, or a proportion of 1 to 5 plus an intensity of 1 to 3")
    return proportion + intensity


def _code(measure: str, text: str) -> float:
    levels = MEASURES[measure].levels or {}
    codes = {name: code for code, name in levels.items()} | (_INTENSITIES if measure == "allred_intensity" else {})
    if text in codes:
        return codes[text]
    # A number is no status: 1 could be low positive or positive.
    if levels[0] == "0" and (code := number_in(text.removesuffix("+").strip())) in levels:
        assert code is not None
        return code
    raise ValueError(f"it must be one of {', '.join(levels.values())}")


def _her2_words(text: str) -> str:
    text = " ".join(
        re.sub(r"her[ -]?2(/neu)?|\b(ihc|score)\b|[()\[\],;:/]|-(?=[a-z ])|(?<=[a-z])-(?=\d)", " ", text).split()
    )
    return {"++": "2+", "+++": "3+"}.get(text) or _SPELLINGS.get(text, text)


def _her2_score(text: str) -> float:
    """A digit, with any words that go with it, as in `2+ (equivocal)`."""
    words = _her2_words(text)
    digit = re.search(r"(?<!\S)\+?([0-3])(\.0)? ?\+?(?!\S)", words)
    scores, words = ({int(digit[1])}, words.replace(digit[0], " ", 1)) if digit else ({0, 1, 2, 3}, words)
    for pattern, fitting in _HER2_WORDS.items():
        words, count = re.subn(rf"\b({pattern})\b", "", words)
        scores &= fitting if count else scores
    if words.strip():
        raise ValueError("it must be one of 0, 1+, 2+, 3+")
    if len(scores) != 1:
        could = " or ".join(f"{own}{'+' * bool(own)}" for own in sorted(scores))
        raise ValueError(f"it could be {could}: write the score" if scores else "its parts contradict each other")
    return scores.pop()


def _her2(measure: str, text: str) -> float:
    """A status or category is its word, or follows from a score."""
    codes = {name: code for code, name in (MEASURES[measure].levels or {}).items()}
    # Beside HER2-low, "negative" is what is left: 0.
    if (words := _her2_words(text)) in codes or (words == "negative" and measure == "her2_category"):
        return codes.get(words, 0)
    score = _her2_score(text)
    if measure == "her2_category" and score == 2:
        raise ValueError("2+ is HER2-low or positive, as ISH decides: write which")
    # A bare number is no status: 1 could be positive.
    if measure != "her2_score" and score and number_in(text) is not None:
        raise ValueError(f"it must be one of {', '.join(codes)}")
    return {"her2_status": (0, 0, 1, 2), "her2_category": (0, 1, 1, 2)}.get(measure, range(4))[int(score)]


def is_her2_category(texts: set[str]) -> bool:
    """Whether a column says HER2-low where it would otherwise say 1+ and 2+."""
    words = set(map(_her2_words, texts))
    return "low" in words and not any(re.search("[12]", own) for own in words)


def parse(measure: str, text: str) -> dict[str, float]:
    """What a tidied cell says, by measure: `5+3` is three readings. Raises ValueError with the cause."""
    if text == "negative" and (measure.startswith("allred") or measure in ("percent_positive", "h_score")):
        text = "0"
    if measure == "allred":
        return _allred(text)
    if measure.startswith("her2"):
        return {measure: _her2(measure, text)}
    if measure == COUNT and re.search(r"\.(?!0$)|%", text):
        raise ValueError(f"it must be a whole number with no separator; for densities give --score {DENSITY}")
    known = MEASURES[measure]
    return {measure: _amount(text, known.most) if known.scale == CONTINUOUS else _code(measure, text)}


def recognise(texts: set[str], marker: str) -> str | None:
    """The measure that a column's values give away, if any."""
    if marker == "her2":
        is_status = set(map(_her2_words, texts)) <= {"negative", "equivocal", "positive"}
        return "her2_category" if is_her2_category(texts) else "her2_status" if is_status else "her2_score"
    if marker == "til":
        # Plain numbers may be counts, densities or stromal percentages.
        return "tils" if any("%" in text for text in texts) else None
    if texts <= {"negative", "low positive", "positive"}:
        return "status"
    if marker == "ki67":
        return "ki67_status" if texts <= {"low", "intermediate", "high"} else "percent_positive"
    for measure, sign in (("percent_positive", "%"), ("allred", r"\d ?\+ ?\d|/ ?8"), ("her2_score", r"^[123] ?\+$")):
        if any(re.search(sign, text) for text in texts):
            return "allred_intensity" if marker in ("er", "pr") and measure == "her2_score" else measure
    return "allred" if marker and all(re.fullmatch(r"\d(\.0)?|negative", text) for text in texts) else None
