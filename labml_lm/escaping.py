"""Text made safe to show."""

import re

# Control codes but for tab and line feed, and the marks that reverse the direction of text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LINE_BREAKING = re.compile("[\t\n\u2028\u2029]")


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def printable(text: str) -> str:
    """The text with its control codes spelt out, so that it cannot drive a terminal."""
    return _CONTROL.sub(_escape, text)


def one_line(text: str) -> str:
    """`printable`, with tabs and line breaks spelt out too."""
    return _LINE_BREAKING.sub(_escape, printable(text))
