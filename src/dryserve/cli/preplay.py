"""`dryserve preplay`."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from dryserve.cli.progress import progress_bar
from dryserve.errors import InputError
from dryserve.workload.limits import MAX_TOKENS

_MAX_TOKENS = 256


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or Hub id with safetensors weights")
    parser.add_argument("prompts", metavar="PROMPTS", help="a prompt a line, or an autobench or ShareGPT file")
    parser.add_argument("--out", required=True, metavar="FILE", help="to replay as a workload's trace")
    parser.add_argument("--max-tokens", type=int, metavar="N", help=f"default: a row's own, or else {_MAX_TOKENS}")
    parser.add_argument("--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for sampling (default: 0)")
    parser.add_argument("--limit", type=int, metavar="N", help="run only the first N prompts")
    parser.add_argument("--skip-chat-template", action="store_true", help="send plain text as it is, not as a message")


def main(arguments: Namespace) -> int:
    from dryserve.preplay.prefixes import shared_prefixes
    from dryserve.preplay.prompts import read_prompts
    from dryserve.workload.preplayed import write_preplay

    _check(arguments)
    prompts = read_prompts(arguments.prompts, arguments.limit)
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError("dryserve preplay needs PyTorch and Transformers: pip install 'dryserve[transformers]'.")
    from dryserve.preplay.model import Player

    player = Player(arguments.model, arguments.temperature, arguments.seed, not arguments.skip_chat_template)
    tokens = [player.tokens(prompt) for prompt in prompts]
    with progress_bar("Running the model") as progress:
        for count, (prompt, ids, sharing) in enumerate(zip(prompts, tokens, shared_prefixes(tokens), strict=True), 1):
            played = player.play(ids, arguments.max_tokens or prompt.max_tokens or _MAX_TOKENS)
            played.arrival_ns, (played.parent, played.shared) = prompt.arrival_ns, sharing
            if progress:
                progress(count / len(prompts))
    preplay = player.preplay
    write_preplay(arguments.out, preplay)
    cut = sum(one.stop == "length" for one in preplay.requests)
    experts = f"the experts of {preplay.layers} layers" if preplay.layers else "no experts, as the model is dense"
    print(f"Wrote {len(prompts):,} requests to {arguments.out}, with {experts}. {cut:,} reached their max_tokens.")
    return 0


def _check(arguments: Namespace) -> None:
    """Before the model runs, which may take hours."""
    from dryserve.files import check_apart, check_place

    for flag, value in (("--max-tokens", arguments.max_tokens), ("--limit", arguments.limit)):
        if value is not None and not 1 <= value <= MAX_TOKENS:
            raise InputError(f"{flag} is {value}. Give a number from 1 to {MAX_TOKENS:,}.")
    if not (arguments.temperature == 0 or 0.01 <= arguments.temperature <= 100):
        raise InputError(f"--temperature is {arguments.temperature}. Give 0, or a number from 0.01 to 100.")
    check_apart([arguments.out], [arguments.prompts])
    check_place(arguments.out)
