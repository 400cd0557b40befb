"""Bytes in any usual encoding to UTF-8."""

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# One page per script. A few accents cannot tell the Latin pages apart, so the others need `code_page`.
CODE_PAGES = ("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030")


def decoded(content: bytes, code_page: str | None = None) -> tuple[bytes, str]:
    """The content as UTF-8, and the encoding that it had. `code_page` is that of a file that is not Unicode."""
    import chardet

    choices = [*UNICODE, *([code_page] if code_page else CODE_PAGES)]
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=choices, no_match_encoding="utf-8")
    encoding = (found["encoding"] or "utf-8").lower()
    return (content, "utf-8") if encoding == "ascii" else (content.decode(encoding).encode(), encoding)
