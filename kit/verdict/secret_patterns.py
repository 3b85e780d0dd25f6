"""Finds the secrets in a text or a command: by the name before them, by their place in a URL, or by their shape."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence

from .secret_names import Secrecy, is_secret, looks_random, secrecy_of

Span = tuple[int, int]

_SHAPES = re.compile(
    r"hf_[A-Za-z0-9]{30,}|api_org_[A-Za-z0-9]{30,}|wandb_v1_\w{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|sk-(?:(?:ant|proj|svcacct|or)-[\w-]{20,}|[A-Za-z0-9]{20,})|sk_(?:live|test)_\w{16,}"
    r"|A[KS]IA[0-9A-Z]{16}\b|AIza[\w-]{35}|ya29\.[\w-]{20,}|xox[a-z]-[\w-]{10,}|nvapi-[\w-]{30,}|dapi[0-9a-f]{32}"
    r"|pypi-AgE[\w-]{30,}|npm_[A-Za-z0-9]{36}|eyJ[\w-]{8,400}\.[\w-]{8,}\.[\w-]*|eyJhcGlf[\w+/]{30,}=*"
    r"|hooks\.slack\.com/services/[\w/]{20,}|discord(?:app)?\.com/api/webhooks/[\w/-]{20,}"
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n)*((?:[^-]|-(?!----)){16,8000})")
_URL_PASSWORD = re.compile(r"""://(?:[^\s:/"']{0,200}:(?!\d+/)((?:(?!://)[^\s"']){1,300})|([\w-]{16,300}))@""")
_BEARER = re.compile(r"(?:Bearer|Basic) +([\w.~+/=-]{8,})")
# A W&B key looks like a git commit, so only its neighbours tell.
_WANDB_KEY = re.compile(r"(?:wandb|W&B)(?:(?!commit|git|sha|hash).){1,80}?(?<![\w/])((?:local-)?[0-9a-f]{40})\b")

_STEM = re.compile(rb"key|token(?!s|iz)|secret|pass|pwd|cred|auth|cookie|sig(?:=|nature=)")
_NAME_CHARACTERS, _LONGEST_NAME = string.ascii_letters + string.digits + "_.-", 60
_REST_OF_NAME = re.compile(r"[\w.-]{0,60}")
_QUOTED = r"""[bf]?(?P<quote>\\?["'])(?:Bearer |Basic )?(?P<quoted>(?:\\.|[^\\\n]){0,4000}?)(?P=quote)"""
_BARE = r"""["']?(?:Bearer |Basic )?(?P<bare>(?:(?![&;,]\w+=|\\[n"'])[^\s"'`]){1,2000})"""
_VALUE = f"(?:{_QUOTED}|{_BARE})"
_ASSIGNED = re.compile(rf"""(?:\\?["']\]?)?(?P<sign>: str = |=(?!=)| +=(?!=) *| ?:(?!:)[ \t]*){_VALUE}""")
_AFTER_OPTION = re.compile(rf"""(?P<sign> +|\\?["'], *){_VALUE}""")
_NEARBY_WORD = re.compile(r"[^\n]{1,40}?(?<![\w./-])([\w+-]{12,200}=*)(?![\w/(\[=+-]|\.\w)")
_SPELLED_OUT = re.compile(r"(?i)(?:api|access|secret|private|wandb|auth) $")
_ANOTHER_WORD = re.compile(r" [A-Za-z]+(?![\w=:])")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[]|(?:args|self|cfg|config|os|opts?|settings|hparams|FLAGS|tokenizer)\.\w")
_ARGUMENT = re.compile(r"[+~]{0,2}([\w.-]+)=(.+)", re.DOTALL)


def secrets_in(text: str) -> Iterator[Span]:
    yield from secrets_by_shape(text)
    for match in (*_BEARER.finditer(text), *_WANDB_KEY.finditer(text)):
        if looks_random(match[1]):
            yield match.span(1)
    done = 0
    # As ASCII, the text keeps its length when it is lowered.
    for stem in _STEM.finditer(text.encode("ascii", "replace").lower()):
        if stem.start() >= done and (rest := _REST_OF_NAME.match(text, stem.start())):
            before = text[max(stem.start() - _LONGEST_NAME, 0) : stem.start()]
            start, done = stem.start() - len(before) + len(before.rstrip(_NAME_CHARACTERS)), rest.end()
            if span := _secret_after(text, start, done):
                yield span
                done = span[1]


def secrets_by_shape(text: str) -> Iterator[Span]:
    """Those that need no name, and so are safe to look for in markup and scripts too."""
    for match in _SHAPES.finditer(text):
        before = text[max(match.start() - 2, 0) : match.start()]
        if not before[-1:].isalnum() or before.startswith("\\"):
            yield match.span()
    for match in _PRIVATE_KEY.finditer(text):
        yield match.span(1)
    for match in _URL_PASSWORD.finditer(text):
        if is_secret(Secrecy.ALWAYS, match[1]) if match[1] else looks_random(match[2]):
            yield match.span(1 if match[1] else 2)


def secret_arguments(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The index of each word that ends in a secret, and the secret, whatever characters it holds."""
    for index, word in enumerate(command):
        option = command[index - 1] if index else ""
        if re.fullmatch(r"--?[\w.-]+", option) and is_secret(secrecy_of(option), word):
            yield index, word
        elif (assigned := _ARGUMENT.fullmatch(word)) and is_secret(secrecy_of(assigned[1]), assigned[2]):
            yield index, assigned[2]


def _secret_after(text: str, start: int, end: int) -> Span | None:
    """What follows the name between `start` and `end`."""
    name = text[start:end]
    spelled_out = _SPELLED_OUT.search(text[max(start - 8, 0) : start])
    secrecy = secrecy_of(spelled_out[0] + name if spelled_out else name)
    if secrecy is Secrecy.NONE:
        return None
    match = _ASSIGNED.match(text, end) or (_AFTER_OPTION.match(text, end) if name.startswith("--") else None)
    if match and (span := _secret_value(name, secrecy, match)):
        return span
    # "Invalid API key provided: ...", or a table's row.
    is_telling = secrecy > Secrecy.IF_RANDOM or (name.lower() == "token" and not match)
    nearby = _NEARBY_WORD.match(text, end) if is_telling else None
    return nearby.span(1) if nearby and looks_random(nearby[1]) else None


def _secret_value(name: str, secrecy: Secrecy, match: re.Match[str]) -> Span | None:
    if match["quote"]:
        return match.span("quoted") if is_secret(secrecy, match["quoted"]) else None
    bare, sign = match["bare"], match["sign"]
    value = bare.rstrip(".,;:)]}")
    is_expression = bare.startswith(("<hidden>", "{", "[", "(")) or value.endswith("(")
    if is_expression or not is_secret(secrecy, bare) or not is_secret(secrecy, value):
        return None
    if not looks_random(value):
        goes_on = _ANOTHER_WORD.match(match.string, match.end())
        is_prose = sign != "=" and value.isalpha() and goes_on
        is_variable = name.lower().endswith(value.lower()) or (sign == " = " and re.fullmatch(r"[A-Za-z_.]+", value))
        is_usage = name.startswith("--") and (sign.strip() or value.replace("_", "-").lower() in name)
        if is_prose or is_variable or (is_usage and sign != "=") or _CODE.match(bare):
            return None
    return match.start("bare"), match.start("bare") + len(value)
