"""Keeping tokens and keys out of results and messages."""

import re
from typing import Any

HIDDEN = "***"

# `max_tokens` and `TOKEN_BUDGET` are no secrets, so only a name's end counts.
_SECRET_ENDINGS = (
    *("token", "key", "keys", "keyid", "secret", "secrets", "password", "passwd", "passphrase"),
    *("credential", "credentials", "auth", "authorization", "cookie", "signature", "connectionstring"),
    "watermarkconfig",  # holds the watermark's keys
)
_CREDENTIALS = (
    r"(?<=://)[^/\s]+(?=@)"  # in a URL
    r"|\b(?:hf_[A-Za-z0-9]{20,}|(?:sk|nvapi)-[\w-]{8,}|gh[pousr]_\w{20,})"
    r"|(?<=[Bb]earer )\S+"
)
_NAMED_VALUE = (
    r"""(?i)((?:token|key|secret|password|credential|signature|sig)["']?\s*[=:]\s*)("[^"]*|'[^']*|[^\s&,}]+)"""
)


def is_secret(name: str) -> bool:
    """Whether a flag, variable or JSON key of this name holds a credential."""
    name = name.lower().replace("-", "_")
    counts_tokens = name.endswith(("_per_token", "_per_ki_token", "_first_token"))
    return name.replace("_", "").endswith(_SECRET_ENDINGS) and not counts_tokens


def scrub_text(text: str) -> str:
    # Compiling the patterns costs more than the rest of parsing, and most texts can match neither.
    if any(sign in text for sign in ("@", "hf_", "sk-", "nvapi-", "gh", "earer ")):
        text = re.sub(_CREDENTIALS, HIDDEN, text)
    if "=" in text or ":" in text:
        text = re.sub(_NAMED_VALUE, rf"\1{HIDDEN}", text)
    return text


def scrub(value: Any) -> Any:
    """A flag's value without the credentials in it."""
    if isinstance(value, str):
        return scrub_text(value)
    if isinstance(value, list):
        return [scrub(item) for item in value]
    if isinstance(value, dict):
        return {key: HIDDEN if is_secret(key) else scrub(item) for key, item in value.items()}
    return value


def shown_name(word: str) -> str:
    """The part of a mistyped flag or key that is safe to quote: what follows the name may be its value."""
    name = re.split(r"[^\w.-]", word.strip(), maxsplit=1)[0]
    run_on = re.match(r"(?i)(.*?(?:api[-_]?key|hf[-_]?token|password)).{3}", name)
    return run_on[1] + "..." if run_on else scrub_text(name[:64])
