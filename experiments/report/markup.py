"""Writes any text so that LaTeX or Markdown shows it as it is."""

import re
import unicodedata

LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # They would be arguments of the row's end before them.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}
IN_EVERY_LATEX = "ßæÆœŒøØłŁı×÷±°µ·²³½§©€–—‘’“”…→←"  # noqa: RUF001
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega"
)
CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
MATH = dict(
    zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ√≤≥≈∞", f"{GREEK} {CAPITALS} surd le ge approx infty".split(), strict=True)
)


def latex(text: str) -> str:
    """It needs no package. A character that pdfLaTeX's fonts lack is shown by its code, such as U+4E2D."""
    escaped = "".join(map(_latex_character, " ".join(text.split())))
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # Two of these would be joined into another character.


def _latex_character(character: str) -> str:
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if " " <= character <= "~" or character in IN_EVERY_LATEX:
        return LATEX.get(character, character)
    if character in MATH:
        return f"$\\{MATH[character]}${{}}"
    if letter.isascii() and len(accents) == 1 and accents[0] in ACCENTS:
        return f"\\{ACCENTS[accents[0]]}{{{letter}}}"
    return f"U+{ord(character):04X}"


def markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#^@]", r"\\\g<0>", " ".join(text.split()))
