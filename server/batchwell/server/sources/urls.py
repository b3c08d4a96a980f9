"""A SOURCE's URL, and keeping its secrets out of all that is shown or stored."""

import re

START = re.compile(r"([a-z][a-z0-9+]*::)*[a-z][a-z0-9+]+://", re.I)
# A password with one of these characters ends the host's name early, and a library would quote it as a bad port.
UNESCAPED_PASSWORD = re.compile(r"(?<=://)[^/?#\s:@\[]*:(?!:|\d+[/?#])[^/?#@\s]*[/?#][^@\s]*@")

_USER = re.compile(r"(?<=://)[^/?\s]*:[^/?\s]*@|(?<=http://)[^/?\s]*@|(?<=https://)[^/?\s]*@", re.I)
_PASSWORD = re.compile(r"(://[^/?:]*):[^/?]*@")
# Outside HTTP a question mark is a wildcard, unless KEY= follows.
_BEFORE_QUERY = r"(https?:/[^?\n]*(?=\?\S)|://[^?\n]*(?=\?[\w.-]+=))"
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[^=&]*|x-goog-[^=&]*|signature|expires|policy|key-pair-id|(aws|google)access(key)?id|sig|sk?[et])=[^&]*",
    re.I,
)


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def redacted(text: str) -> str:
    """The text with no password, token or query in any of its URLs."""
    return re.sub(_BEFORE_QUERY + r"\S*", r"\1", _without_user(text), flags=re.I)


def label(url: str) -> str:
    """As `redacted`, for text that is one URL. Its query runs to the end, even past a space."""
    return re.sub(_BEFORE_QUERY + ".*", r"\1", _without_user(url), flags=re.I | re.S)


def unsigned(url: str) -> str:
    """What stays the same when a URL is signed again. The rest of a query may say which file is meant."""
    return _SIGNATURE.sub("", _PASSWORD.sub(r"\1@", url))


def possible_ends(text: str) -> list[int]:
    """Where the URL of `URL[:ARRAYS]` may end, the longest reading first."""
    if UNESCAPED_PASSWORD.search(text):  # it is refused whole, since a shorter reading may end inside the password
        return [len(text)]
    last = START.match(text)
    while last and (inner := re.compile(r"::[a-z][a-z0-9+]+://", re.I).search(text, last.end())):
        last = inner
    assert last
    if is_http(text[last.start() :].lstrip(":")) and "?" in text[last.end() :]:
        # A server may ignore its query, so that it answers does not show that a colon belongs to the query.
        arrays = re.compile(r"\?.*(:)(?!//|\d\d(\.\d+)?Z?$)[^:&]*$").search(text, last.end())
        return [arrays.start(1) if arrays else len(text)]
    path_start = text.find("/", last.end())  # past a password's and a port's colons
    colons = [colon.start() for colon in re.finditer(":", text) if 0 <= path_start < colon.start()]
    return [len(text), *reversed(colons)]


def _without_user(text: str) -> str:
    return _USER.sub("", UNESCAPED_PASSWORD.sub("", text))
