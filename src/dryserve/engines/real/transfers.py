"""Answers a real scheduler's questions about its transfers, with the links that the fast one uses."""

from dryserve.cache.bus import Bus
from dryserve.cache.links import Links
from dryserve.engines.real.token_ids import TokenIds
from dryserve.engines.real.worker.protocol import Transfer


def answer_copy(bus: Bus, transfer: Transfer) -> int:
    """When one of vLLM's ends, on a link that it shares with a NIC."""
    return (bus.into if transfer.what == "load" else bus.out).copy(*transfer.numbers)


def answer_transfer(links: Links, transfer: Transfer, ids: TokenIds) -> int:
    links.now = transfer.now
    match transfer.what, transfer.numbers:
        case "write", [tokens]:
            return links.write(tokens)
        case "load", [tokens]:
            return links.load(tokens)
        case "look_up", [last_token, start, end]:
            return links.look_up(ids.stored_text(last_token, end - 1), start, end)
        case "store", [last_token, start, end]:
            return links.store(ids.stored_text(last_token, end - 1), start, end)
        case "read", [tokens]:
            return links.read(tokens)
        case "read_end", [number]:
            return links.read_end(number)
        case "take_read", [number]:
            return links.take_read(number)
        case "stop_read", [number]:
            links.stop_read(number)
            return 0
        case "rest", [due, waiting]:
            return links.rest(due, waiting > 0)
    raise AssertionError(transfer)
