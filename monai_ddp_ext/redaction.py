"""Keeping the passwords and tokens of URIs out of text that people read."""

import json
import re
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

_SECRET_PARAMETER = re.compile(
    r"""([?&;](?:[\w-]{0,40}(?:password|passwd|pwd|token|secret|api[_-]?key|access[_-]?key|signature)
        |pass|key|sig|auth|odbc_connect)=)([^\s&"\\]*[^\s&"\\'),;:.\]}])""",
    re.IGNORECASE | re.VERBOSE,
)
_USER_INFO = re.compile(
    r"""(?<=://)(?:
        [^\s/":\[]{0,256}:(?!\d{0,5}[/\\]|\d{1,5}['),])[^\s"]{0,4096}  # user:password, where `/` is often not escaped
        |[^\s/",]{1,4096}                                             # a token
    )@""",
    re.VERBOSE,
)
_SHORTEST_PIECE = 4  # A shorter one would be found in other words.
_LOCAL = re.compile(r"file:|sqlite:", re.IGNORECASE)
_known: dict[str, str] = {}  # text that only a remembered URI explains, and what replaces it


def redact(text: str) -> str:
    """`text` with `***` for the user, password and tokens of every URI in it."""
    text = redact_known(text)
    if "@" in text:
        text = _USER_INFO.sub(f"{MASK}@", text)
    return _SECRET_PARAMETER.sub(rf"\1{MASK}", text) if "=" in text else text


def redact_known(text: str) -> str:
    """Hide the secrets of remembered URIs only. For the user's own data, where a guess would alter other values."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, _known[secret])
    return text


def redact_uri(uri: str) -> str:
    """For a text that is one URI, even if its scheme is missing."""
    scheme, separator, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    user_info = "" if _LOCAL.match(uri) else _user_info(f"://{rest}")
    return redact(f"{scheme}{separator}{MASK}{rest[len(user_info) :]}" if user_info else uri)


def redact_all(content: Any) -> Any:
    """A copy of nested lists and dictionaries, with each string redacted."""
    if isinstance(content, dict):
        return {key: redact_all(value) for key, value in content.items()}
    if type(content) in (list, tuple):
        return type(content)(map(redact_all, content))
    return redact(content) if isinstance(content, str) else content


def remember(uri: str) -> bool:
    """Also hide this URI's secrets where no pattern could find them. Returns whether it has any.

    A password is never replaced on its own: it is often a word such as `mlflow`, which the gaps would give away.
    """
    found = {f"{name}{value}": f"{name}{MASK}" for name, value in _SECRET_PARAMETER.findall(uri)}
    if user_info := _user_info(uri):
        found[f"://{user_info}@"] = f"://{MASK}@"
        # A library that splits at an unescaped character takes a piece of the password for a host or a port, and
        # quotes that piece in its error.
        user, _, password = user_info.partition(":")
        for cut in re.finditer("[@/?#]", password):
            before, after = password[: cut.start()], password[cut.end() :]
            pieces = {f"{user}:{before}": before, f"'{before}'": before, f"{after}@": after}
            found |= {
                text: text.replace(piece, MASK) for text, piece in pieces.items() if len(piece) >= _SHORTEST_PIECE
            }
    for secret, mask in found.items():
        spellings = {secret, unquote(secret), quote(secret, ":/@?&=%", errors="replace"), repr(secret)[1:-1]}
        _known.update(dict.fromkeys([*spellings, json.dumps(secret)[1:-1]], mask))
    return bool(found)


def without_secrets(uri: str) -> str:
    """The URI with its user, password and tokens left out. It still tells one store from another."""
    if user_info := _user_info(uri):
        uri = uri.replace(f"{user_info}@", "", 1)
    bare = _SECRET_PARAMETER.sub(lambda found: "?" * (found[0][0] == "?"), uri)
    return uri if bare == uri else bare.replace("?&", "?").rstrip("?")


def _user_info(uri: str) -> str:
    """All before the last `@`, but for one in a parameter such as `?user=ada@lab`."""
    if _LOCAL.match(uri):
        return ""
    return re.split(r"\?\w+=", uri.partition("://")[2])[0].rpartition("@")[0]
