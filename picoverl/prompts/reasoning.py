"""Reasoning blocks. What stands in one is trained on, but it is no answer and no action."""

import re

from picoverl.protocols import Messages

CLOSERS = {  # by their openers
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
# A closer without an opener ends a block that the prompt opened. <|end|> ends other things too.
MARK = re.compile("|".join(map(re.escape, sorted({*CLOSERS, *CLOSERS.values()} - {"<|end|>"}))))
_HEADER = re.compile(r"(<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def after(text: str, position: int, closer: str) -> int:
    """Where the text goes on after the block. One that never closes takes all the rest."""
    end = text.find(closer, position)
    return len(text) if end < 0 else end + len(closer)


def removed(text: str, awaited: str = "") -> str:
    """`awaited` is the closer of a block that is open at the start."""
    kept: list[str] = []
    position = after(text, 0, awaited)
    while mark := MARK.search(text, position):
        kept = [*kept, text[position : mark.start()]] if mark[0] in CLOSERS else []
        position = after(text, mark.end(), CLOSERS.get(mark[0], ""))
    return _HEADER.sub("", "\n".join(filter(None, [*kept, text[position:]])))


def awaited_after(context: str, messages: Messages, special: re.Pattern[str]) -> str:
    """The closer of the block that the end of this rendered conversation leaves open, or ""."""
    marks = list(MARK.finditer(context))
    if not marks or marks[-1][0] not in CLOSERS:
        return ""
    opener, rest = marks[-1][0], context[marks[-1].end() :]
    # An instruction may only speak of the opener. Then the rest of its message follows.
    others = [str(m.get("content")) for m in messages if m["role"] != "assistant"]
    endings = tuple(text.rpartition(opener)[2].rstrip() for text in others if opener in text)
    is_quoted = rest.strip() and (special.search(rest) or rest.startswith(endings))
    return "" if is_quoted or CLOSERS[opener] in rest else CLOSERS[opener]
