"""Splitting shell text into commands and words. Nothing is run."""

import os
import re
from collections.abc import Iterator, Mapping

from dryserve.errors import InputError
from dryserve.scenario.secrets import HIDDEN, is_secret

MAX_CHARACTERS = 1 << 17  # Linux's own limit for the argument of `sh -c`
MAX_DEPTH = 8

# What cannot be expanded stays in its word between two of these, and is an error only where the word's value matters.
UNSET = "\0"

Piece = tuple[str, str]  # the quote around it ("" for none), and its text
Word = list[Piece]

_SCRIPT_ARGUMENTS = ("$@", "$*", "${@}")
_EXPANSION = r"\$\{(?:[^{}]|\{[^{}]*\})*\}|\$\((?:[^()]|\([^()]*\))*\)|\$\w+|\$[@*]|`[^`]*`"
_PLACEHOLDER = r"<\w[\w ./-]*(?<! )>"  # `<your key>` in a command from a manual
_TOKEN = (
    # YAML folds a continued line into `\ `, so a backslash and blanks between words continue the line too.
    r"(?P<blank>[^\S\n]+|(?<!\S)\\(?:\s+|$)|\\\s+(?=-)|\\[^\S\n]+\n|\\$|(?<![^\s;&|])#.*|`#[^`]*`"
    r"|(?<!\S)[`^][^\S\n]*\n"  # PowerShell's and cmd's ways to continue a line
    r"|> +(?=--))"  # the prompt that a terminal shows before a continued line
    r"|(?P<joined>\\\n)"
    rf"|(?P<redirect>(?!{_PLACEHOLDER})(?:(?<!\S)\d|&)?(?:>>?&?|<))"
    r"|(?P<end>[\n;&|]+)"
    r"|'(?P<single>[^']*)'"
    r'|"(?P<double>(?:[^"\\]|\\[\s\S])*)"'
    r"|\\(?P<escaped>.)"
    rf"""|(?P<bare>{_EXPANSION}|{_PLACEHOLDER}|[^\s'"\\$`;&|<>]+|[$`])"""
)


def statements(text: str) -> Iterator[tuple[list[Word], bool]]:
    """Each command's words, less its redirections, and whether nothing but a line's end closed it."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the command is longer than {MAX_CHARACTERS:,} characters.")
    text = text.replace("\r\n", "\n").replace(UNSET, "")
    if not any(sign in text for sign in "\\'\"$`;&|<>#\n"):
        yield [[("", word)] for word in text.split()], True
        return
    words: list[Word] = []
    word: Word = []
    redirected = False
    for kind, piece in _tokens(text + "\n;"):
        if kind in ("single", "double", "escaped", "bare"):
            word.append(({"bare": "", "double": '"'}.get(kind, "'"), piece))
        elif kind != "joined":
            if word:
                words += [] if redirected else [word]
                word, redirected = [], False
            if kind == "redirect":
                redirected = True
            elif kind == "end":
                yield words, not piece.strip("\n")
                words, redirected = [], False


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    match = re.compile(_TOKEN).match
    position = 0
    while position < len(text):
        token = match(text, position)
        if token is None or token.lastgroup is None:
            raise InputError(f"the command opens a quote ({text[position]}) and never closes it.")
        yield token.lastgroup, token[token.lastgroup]
        position = token.end()


def literal(word: Word) -> str:
    return "".join(text for _, text in word)


def expand(word: Word, variables: Mapping[str, str], split: bool = True) -> list[str]:
    """The arguments that a word becomes: an unquoted variable may give several, or none."""
    if literal(word) in _SCRIPT_ARGUMENTS and word[0][0] != "'":
        return []
    fields = [""]
    for index, (quote, text) in enumerate(word):
        if quote == "'":
            fields[-1] += text
        elif quote == '"':
            fields[-1] += substitute(text, variables, escapes=True)
        elif text[0] in "$`":
            value = substitute(text, variables)
            first, *rest = re.split(r"\s+", value) if split and UNSET not in value else [value]
            fields[-1] += first
            fields += rest
        elif text[0] == "<":
            fields[-1] += f"{UNSET}{text}{UNSET}"
        else:
            fields[-1] += os.path.expanduser(text) if index == 0 else text
        _check_size(len(fields) + len(fields[-1]))
    return [field for field in fields if field] or ([""] if any(quote for quote, _ in word) else [])


def substitute(text: str, variables: Mapping[str, str], escapes: bool = False, depth: int = 0) -> str:
    """`text` with its variables filled in."""
    if "$" not in text and "`" not in text and not (escapes and "\\" in text):
        return text
    size = 0

    def replace(found: re.Match[str]) -> str:
        nonlocal size
        if found[0][0] == "\\":
            return found[0][1:].strip("\n") if escapes else found[0]
        value = _value(found[0], variables, depth)
        size += len(value)
        _check_size(size)
        return value

    return re.sub(rf'\\["\\$`\n]|{_EXPANSION}', replace, text)


def _value(expansion: str, variables: Mapping[str, str], depth: int) -> str:
    if expansion in _SCRIPT_ARGUMENTS:
        return ""
    # Kubernetes writes a variable as $(NAME).
    parts = re.fullmatch(r"(?s)[$`][{(]?(\w+)(?:(:?)([-=+?])(.*?))?[})`]?", expansion)
    if parts is None or (parts[3] and expansion[1] != "{") or depth > MAX_DEPTH:
        return f"{UNSET}{expansion}{UNSET}"
    name, colon, operator, other = parts.groups()
    value = variables.get("PWD" if name == "pwd" else name)
    if colon and not value:
        value = None
    if operator == "+":
        return "" if value is None else substitute(other, variables, depth=depth + 1)
    if value is None and operator in ("-", "="):
        value = substitute(other.strip("\"'"), variables, depth=depth + 1)
    if value is None:
        return f"{UNSET}${{{name}}}{UNSET}"
    return HIDDEN if is_secret(name) and not value.isdigit() else value


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"the command's variables expand to more than {MAX_CHARACTERS:,} characters.")


def require_set(word: str, purpose: str) -> str:
    """`word`, which must hold nothing that could not be expanded."""
    if UNSET not in word:
        return word
    unknown = word.split(UNSET)[1]
    if unknown.startswith("<"):
        raise InputError(f"{purpose} depends on a <placeholder>. Write its value.")
    if name := re.fullmatch(r"\$\{(\w+)\}", unknown):
        raise InputError(f"${name[1]} is not set, and {purpose} depends on it. Export it, or write its value.")
    raise InputError(f"{purpose} depends on a $(...) or ${{...}} that only a shell can work out. Write its value.")


def readable(word: str) -> str:
    """`word` with each unset variable as it was written, and without the commands in it, which may hold anything."""
    parts = word.split(UNSET)
    parts[1::2] = [part if re.fullmatch(r"\$\{\w+\}|<.*", part) else "$(...)" for part in parts[1::2]]
    return "".join(parts)


def assignment(word: str) -> tuple[str, str] | None:
    name, equals, value = word.partition("=")
    return (name, value) if equals and name.isidentifier() else None


def quoted(word: str) -> str:
    if word and not any(sign in word for sign in " \t\n'\"\\$`;&|<>(){}#"):
        return word
    return "'" + " ".join(word.split()).replace("'", "'\\''") + "'"
