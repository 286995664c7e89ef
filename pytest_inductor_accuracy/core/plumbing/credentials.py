"""Keeps passwords and tokens out of all that is written or printed.

A credential is recognised by its position in a URL or a header, or by the name of the variable,
setting or option that holds it. One that is recognised by name is then hidden in all other text.
"""

import functools
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

# A plain word, so that it needs no quotes in a shell, a URL or Python.
HIDDEN = "REDACTED"

# A shorter value could be any word or number, so other text is not searched for it.
_SHORTEST_SOUGHT = 6
# A shorter value of only letters is hidden only as a whole word, as it could be part of a path or
# an id. A shorter user name in a URL is not taken for a token.
_SHORTEST_TOKEN = 16
_SECRET_WORDS = (
    "passwords?|passwd|passphrase|secrets?|token|credentials?|authorization"
    "|(?:api|access|secret|private|account|license|auth|signing)_?keys?"
)
# In the compiler's settings these have other meanings too, so they count only at the end of a
# variable or an option.
_SECRET_ENDING = re.compile(
    r"_(?:PASS|PWD?|PAT|AUTH|(?<!CACHE_)KEY)$|^-.*-(?:pass|pwd?|pat|auth|(?<!cache-)key)$"
)
# HF_TOKEN_PATH says where a credential is, and pad_token belongs to a tokenizer.
_HARMLESS_NAME = re.compile(
    r"_(?:path|file|dir|name|id|url|type)$|(?:pad|[be]os|unk|sep|cls|mask|stop)_token"
)
# The second group of each of these patterns is the credential.
_USER_OR_TOKEN = re.compile(r"((?<!ssh)://)(?!git@)([^\s:/@\"']+)(?=@)")
_IN_ITS_PLACE = (
    # A password may hold @ and /, so it reaches to the last @. Digits before a / are a port.
    # A URL that was taken for a path has lost one of its slashes.
    re.compile(r"(\w://?[^\s:/]*:)(?!\d*(?:[/?#\"',]|\s|$))((?:(?!://)\S){1,4096})(?=@)"),
    re.compile(r"(://[^\s:/@]*:)(\d+['\",][^\s/@]*)(?=@)"),
    # Only the paths of pages, repositories and files have an @, so elsewhere this is a password.
    re.compile(r"(\b(?!http|git|ssh|file)[a-z]+://[^\s:/]*:)(\d*[/?#][^\s\"',@]*)(?=@)"),
    _USER_OR_TOKEN,
    re.compile(
        r"([?&;][\w.-]{0,40}(?:pass|password|passwd|pwd?|secret|token|key|sig|signature|credential|auth)=)"
        r"([^\s&;#\"']+)",
        re.IGNORECASE,
    ),
    re.compile(r"(Authorization['\"]?: ['\"]?(?:Bearer|Basic|Token) )([\w.~+/=-]+)", re.IGNORECASE),
)
# Only a setting is searched for these, since code and messages have such text for other reasons.
_LOGIN = re.compile(r"^([\w.-]*:)([^\s/]+)(?=@(?!sha256:)[\w.-]+(?:[:/]|$))")
_NAMED_PART = re.compile(r"(?=\b([\w-]+)[\"']? ?[=:] ?(\"[^\"]*\"|'[^']*'|[^\s,;&\"'}]+))")
_MAY_HAVE_A_PLACE = (":/", "?", ";", "uthorization")

_given: set[str] = set()


def learn(*settings: Mapping[str, Any]) -> None:
    """Make `hide` hide the credentials in these settings, besides those in the environment."""
    _given.update(found for each in settings for found in credentials_in(each))


def known_credentials() -> frozenset[str]:
    """The credentials that this process knows. Pass them to `hide` to speed up many calls."""
    return _in_variables(tuple(os.environ.items())) | _given


def hide(text: str, known: frozenset[str] | None = None) -> str:
    if any(sign in text for sign in _MAY_HAVE_A_PLACE):
        for pattern in _IN_ITS_PLACE:
            text = pattern.sub(rf"\1{HIDDEN}", text)
    for spelling in _spellings(known_credentials() if known is None else known):
        if spelling.isalpha() and len(spelling) < _SHORTEST_TOKEN:
            text = re.sub(rf"(?<![\w./-]){spelling}(?![\w/-]|\.\w)", HIDDEN, text)
        else:
            text = text.replace(spelling, HIDDEN)
    return text


def hide_in_bytes(content: bytes) -> bytes:
    return hide(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def hide_in_settings(value: Any, name: str = "") -> Any:
    """A copy of variables or settings, which may be nested."""
    if isinstance(value, Mapping):
        return {key: hide_in_settings(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [hide_in_settings(inner, name) for inner in value]
    if _is_secret(name, value):
        return HIDDEN
    if not isinstance(value, str):
        return value
    for part in _secret_parts(value):
        value = value.replace(part, HIDDEN)
    return hide(value, frozenset())


def hide_in_options(words: Sequence[str]) -> list[str]:
    """For the words of a command line, such as `--token=VALUE` or `--token VALUE`."""
    return [start + hide_in_settings(value, name) for name, start, value in _options(words)]


def hide_in_command(command: str, known: Iterable[str]) -> str:
    """In a shell command, even a short credential is recognised by the = or option before it."""
    for credential in known:
        for spelling in _spellings_of(credential):
            place = rf"((?:=|--[\w-]+ )['\"]*){re.escape(spelling)}(?![^\s'\",}}\]])"
            command = re.sub(place, rf"\1{HIDDEN}", command)
    return hide(command, frozenset(known))


def without_credentials(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that hold no credential. A rerun inherits the rest from its shell."""
    return {name: text for name, text in variables.items() if hide_in_settings(text, name) == text}


def options_as_settings(words: Sequence[str]) -> dict[str, list[str]]:
    settings: dict[str, list[str]] = {}
    for name, _, value in _options(words):
        settings.setdefault(name, []).append(value)
    return settings


def credentials_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from credentials_in(inner, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from credentials_in(inner, name)
    elif _is_secret(name, value):
        yield str(value)
    elif isinstance(value, str):
        yield from _secret_parts(value)
        for pattern in _IN_ITS_PLACE:
            shortest = _SHORTEST_TOKEN if pattern is _USER_OR_TOKEN else 1
            yield from (found[2] for found in pattern.finditer(value) if len(found[2]) >= shortest)


def _secret_parts(setting: str) -> list[str]:
    """As in `user:PASSWORD@host`, in `host=db password=PASSWORD`, or in JSON."""
    named = ((name, part.strip("\"'")) for name, part in _NAMED_PART.findall(setting))
    parts = [part for name, part in named if _is_secret(name, part) and not part.startswith("//")]
    return parts + [found[2] for found in _LOGIN.finditer(setting)]


def _is_secret(name: str, value: Any) -> bool:
    """Booleans are never secret. Nor are the values of names like token_count or --token-mixer."""
    text, words = str(value).lower(), re.sub(r"[\W_]+", "_", name.lower())
    if text in ("", "0", "1", "true", "false", "none") or _HARMLESS_NAME.search(words):
        return False
    ending = "$" if text.isdecimal() or name.startswith("-") else "(?![a-z])"
    return bool(re.search(f"(?:{_SECRET_WORDS}){ending}", words) or _SECRET_ENDING.search(name))


def _options(words: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """For each word: the option that it belongs to, what stands before its value, and the value."""
    for before, word in itertools.pairwise(["", *words]):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            yield name, name + equals, value
        else:
            yield "" if "=" in before else before, "", word


@functools.lru_cache(maxsize=4)
def _in_variables(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    return frozenset(credentials_in(dict(variables)))


@functools.lru_cache(maxsize=64)
def _spellings(credentials: frozenset[str]) -> list[str]:
    """The longest comes first, since one credential may be a part of another."""
    sought = (each for each in credentials if len(each) >= _SHORTEST_SOUGHT and each != HIDDEN)
    return sorted({form for each in sought for form in _spellings_of(each)}, key=len, reverse=True)


def _spellings_of(credential: str) -> set[str]:
    """The credential itself, and its escaped forms in a URL, in Python and in shells."""
    quoted = shlex.quote(f" {credential}")[2:-1], credential.replace("'", "''")
    in_url = unquote(credential), quote(os.fsencode(credential), safe="")
    return {credential, repr(credential)[1:-1], *quoted, *in_url}
