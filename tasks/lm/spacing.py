"""How a corpus sets its punctuation. A model knows only the spacing that it was trained on."""

import re
from typing import Literal

Spacing = Literal["plain", "wikitext"]


def respace(text: str, spacing: Spacing) -> str:
    """Ordinary text as the corpus would have it: `Alice's well-known list:` as `Alice 's well @-@ known list :`."""
    if spacing == "plain":
        return text
    text = re.sub(r"[^\w\s'@]", _set_apart, text)
    text = re.sub(r"(?<=\w)'", " '", text)
    return " ".join(text.split())


def _set_apart(mark: re.Match[str]) -> str:
    before, after = mark.string[: mark.start()][-1:], mark.string[mark.end() :][:1]
    joins = (
        before.isalnum() and after.isalnum()
        if mark[0] == "-"
        else mark[0] in ".," and before.isdigit() and after.isdigit()
    )
    return f" @{mark[0]}@ " if joins else f" {mark[0]} "
