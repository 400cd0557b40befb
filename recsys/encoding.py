"""Bytes in any usual encoding to UTF-8."""

import json
import re

from recsys.errors import AmbiguousInputError

WESTERN = "cp1252"
OTHER_LATIN = ("cp1250", "cp1254", "cp1257")  # a few accents cannot prove one of these, so it is asked about
OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030")
_WORDS = re.compile(rb"(?<![\x40-\xff])[\x40-\x7f]*+[\x80-\xff][\x40-\xff]*+")  # ASCII ones would drown the evidence
SAMPLE_BYTES = 2**20


def decoded(content: bytes, code_page: str | None = None, name: str = "The file") -> tuple[bytes, str]:
    """The content as UTF-8, and the encoding that it had. `code_page` is that of a file that is not Unicode."""
    encoding: str = json.detect_encoding(content)
    try:
        return content if content.isascii() and encoding == "utf-8" else content.decode(encoding).encode(), encoding
    except UnicodeDecodeError as error:
        encoding = code_page or _code_page(content, error.start, name) if encoding == "utf-8" else encoding
    return content.decode(encoding, "replace" if code_page == "utf-8" else "strict").encode(), encoding


def _code_page(content: bytes, first_fault: int, name: str) -> str:
    import chardet

    start = max(first_fault - SAMPLE_BYTES // 2, 0)
    words = list(dict.fromkeys(_WORDS.findall(content, start, start + SAMPLE_BYTES)))
    sample, setting = b" ".join(words), "Under [data] in recsys.toml, set code_page"
    as_unicode = sample.decode(errors="replace")
    if len(re.findall(r"[^\x00-\x7f\ufffd]", as_unicode)) >= as_unicode.count("\ufffd"):
        raise AmbiguousInputError(
            f"{name} is UTF-8, but has a damaged character on line {content.count(b'\n', 0, first_fault) + 1:,}.\n"
            f'Mend it. Or: {setting} = "utf-8" to put a mark in its place, and pass --config.',
            code_page="utf-8",
        )
    choices = [WESTERN, *OTHER_LATIN, *OTHER_SCRIPTS]
    found = (chardet.detect(sample, include_encodings=choices, compat_names=False)["encoding"] or WESTERN).lower()
    for word in words if found in OTHER_LATIN else ():
        if (western := word.decode(WESTERN, "replace")) != (other := word.decode(found, "replace")):
            raise AmbiguousInputError(
                f'{name} is not UTF-8. It says "{other[:40]}" in {found}, and "{western[:40]}" in {WESTERN}.\n'
                f'{setting} = "{found}" or "{WESTERN}", and pass --config. Or save it as UTF-8.',
                code_page=found,
            )
    return WESTERN if found in OTHER_LATIN else found
