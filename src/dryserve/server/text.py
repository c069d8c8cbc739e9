"""Text to token ids and back, and the filler that answers are made of."""

import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jinja2

from dryserve.catalog.sources import find_config
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario
from dryserve.server.text_estimate import Estimator
from dryserve.server.text_model import Files, ModelTokenizer, Unavailable, read_file
from dryserve.server.text_template import PLAIN, compile_template, conversation, render

# Stands for an answer while a template is rendered. No prompt can hold it, and it never reaches the ids.
_MARK = secrets.token_hex(12)
_MARKED = re.compile(rf"{_MARK}(\d+)x")
_CUT = f"{_MARK}cut"  # where a message that is to be continued ends
IMAGE = f"{_MARK}image"  # stands for one in a message's text, and is encoded as IMAGE_TOKEN
IMAGE_TOKEN = -1


class Text:
    """With no arguments, it estimates. `templates` are by name: "default" and, for some models, "tool_use"."""

    def __init__(
        self,
        tokenizer: Estimator | ModelTokenizer | None = None,
        templates: dict[str, jinja2.Template] | None = None,
        variables: dict[str, Any] | None = None,
        notice: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer or Estimator()
        self._templates = templates or {"default": compile_template(PLAIN)}
        self._variables = variables or {}
        self.notice = notice
        self.ids = self._tokenizer.ids  # those that text encodes to: an estimate's lie above the model's vocabulary
        self.piece = self._tokenizer.piece  # a space and a word
        self.filler = list(self.piece)
        self._word_ids = {piece[1:]: token for token, piece in self.piece.items()}
        self._prompt_ends_in_space = False
        with suppress(InputError):
            self._prompt_ends_in_space = self._render([{"role": "user", "content": "a"}], None, True, {}).endswith(" ")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        first, *later = text.split(IMAGE)
        ids = self._tokenizer.encode(first, add_special_tokens)
        for piece in later:
            ids += [IMAGE_TOKEN, *self._tokenizer.encode(piece, False)]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        if ids and not 0 <= min(ids) <= max(ids) < 1 << 32:
            raise InputError("A token id is out of range.")
        return self._tokenizer.decode(ids)

    def chat(
        self, messages: Any, /, tools: Any = None, add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> list[int]:
        """An answer of filler keeps the ids that it was generated with, whoever has trimmed it since."""
        shaped = conversation(messages)
        answers: list[list[int]] = []
        for message in shaped:
            if message["role"] == "assistant" and (answer := self._as_filler(message["content"])):
                message["content"] = f"{_MARK}{len(answers)}x"
                answers.append(answer)
        if template_kwargs.get("continue_final_message"):
            shaped[-1]["content"] += _CUT
        rendered = self._render(shaped, tools, add_generation_prompt, template_kwargs)
        *parts, rest = _MARKED.split(rendered.partition(_CUT)[0])
        ids: list[int] = []
        for before, number in zip(parts[::2], parts[1::2], strict=True):
            # A space that a template puts before an answer is the one that its first word has.
            ids += self.encode(before if self._prompt_ends_in_space else before.removesuffix(" "), False)
            ids += answers[int(number)]
        return ids + self.encode(rest, False)

    def _as_filler(self, content: str) -> list[int] | None:
        try:
            return [self._word_ids[word] for word in content.strip().split(" ")]
        except KeyError:
            return None

    def _render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool, more: dict[str, Any]) -> str:
        template = (self._templates.get("tool_use") if tools else None) or self._templates["default"]
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
        return render(template, {"documents": None} | self._variables | more | fixed)


def load_text(scenario: Scenario) -> Text:
    command = scenario.serve
    source, files = tokenizer_files(command)
    given = _given_template(command)
    defaults = command.flags.get("default_chat_template_kwargs")
    variables = defaults if isinstance(defaults, dict) else {}
    try:
        tokenizer = ModelTokenizer(files)
        config = files.read_object("tokenizer_config.json")
        variables = _special_tokens(config) | variables
        templates = given or _own_templates(files, config)
    except Unavailable as reason:
        return Text(None, given, variables, estimate_notice(command, source, reason, "4 bytes"))
    if not templates:
        return Text(tokenizer, notice=f"Token counts of chats are estimates: {source} has no usable chat template.")
    if (named := command.flags.get("chat_template")) and not given:
        notice = f"Token counts of chats are estimates: {named} is not a file here, so the model's template is used."
        return Text(tokenizer, templates, variables, notice)
    return Text(tokenizer, templates, variables)


def tokenizer_files(command: Command) -> tuple[str, Files]:
    """And the name of their source."""
    flags, revision = command.flags, command.flags.get("revision")
    source = flags.get("tokenizer") or flags.get("tokenizer_path") or find_config(command.model, revision)[0]
    return source, Files(source, flags.get("tokenizer_revision") or revision)


def estimate_notice(command: Command, source: str, reason: Unavailable, token: str) -> str:
    flag = "--tokenizer" if command.engine == "vllm" else "--tokenizer-path"
    return (
        f"Token counts of text are estimates, at {token} a token: the tokenizer of {source} is not at hand "
        f"({reason}). For exact counts, add {flag} FOLDER to the command."
    )


def _special_tokens(config: dict[str, Any]) -> dict[str, Any]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}


def given_source(command: Command) -> str | None:
    """--chat-template is a file or the template itself. It may also name one that only the engine's image has."""
    given: str = command.flags.get("chat_template") or ""
    try:
        source = read_file(given) if os.path.isfile(given) else given
    except InputError as error:
        raise InputError(f"--chat-template: {error}") from None
    return source if "{{" in source or "{%" in source else None


def _given_template(command: Command) -> dict[str, jinja2.Template] | None:
    source = given_source(command)
    try:
        return {"default": compile_template(source)} if source else None
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        raise InputError(f"--chat-template is not a Jinja template: {error}. Correct it or leave it out.") from None


def own_source(files: Files, config: dict[str, Any]) -> Any:
    """The model's template, or a list of named ones."""
    return (
        files.read("chat_template.jinja")
        or config.get("chat_template")
        or files.read_object("chat_template.json").get("chat_template")
    )


def _own_templates(files: Files, config: dict[str, Any]) -> dict[str, jinja2.Template] | None:
    found = own_source(files, config)
    try:
        sources = (
            {"default": found} if isinstance(found, str) else {one["name"]: one["template"] for one in found or []}
        )
        templates = {name: compile_template(sources[name]) for name in ("default", "tool_use") if name in sources}
    except (jinja2.TemplateSyntaxError, RecursionError, KeyError, TypeError):
        return None
    return templates if "default" in templates else None
