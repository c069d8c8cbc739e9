"""A text under an adapter and with images in it, as runs of its own.

A version is remembered by the runs of the plain text and never refers back to them, so it is freed with them.
"""

from mypy_extensions import i64

from dryserve.workload.request import Image, Run, Versions

# Of one run. A system prompt that lasts the whole workload would else remember every image that ever followed it.
_MOST_VERSIONS = 200_000  # not Final, so that a test can lower it in a compiled build


def versions_of(run: Run) -> Versions:
    if run.versions is None:
        run.versions = Versions()
    return run.versions


def version(top: Versions, text: Run, adapter: str, images: list[Image], inserted: bool) -> Run:
    """Images are `inserted` between the text's tokens, or else stand in the place of as many of them.

    Two versions agree as far as their adapters, their images and their texts outside the images do.
    """
    runs = text.lineage()
    last: Run | None = None
    holder = top
    at: i64 = 0
    shift: i64 = 0
    depth: i64 = 0
    shown: i64 = 0
    while True:
        while depth + 1 < len(runs) and runs[depth + 1].start + shift <= at:
            depth += 1
        image = images[shown] if shown < len(images) else None
        if image is not None and image.start == at:
            # One with a name may follow the same prefix in any text, so the prefix remembers it.
            holder = holder if image.named else versions_of(runs[depth])
            last = _next(holder, last, adapter, at, image.key)
            at += image.tokens
            shift += image.tokens if inserted else 0
            shown += 1
            continue
        holder = versions_of(runs[depth])
        last = _next(holder, last, adapter, at, -1)
        if depth + 1 < len(runs):
            at = runs[depth + 1].start + shift
            at = at if image is None else min(at, image.start)
        elif image is not None:
            at = image.start
        else:
            return last


def _next(holder: Versions, last: Run | None, adapter: str, at: i64, image: i64) -> Run:
    key = (adapter if last is None else last, int(at), int(image))
    run = holder.runs.pop(key, None) or Run(last, at)
    holder.runs[key] = run
    if len(holder.runs) > _MOST_VERSIONS:
        holder.runs = dict(list(holder.runs.items())[_MOST_VERSIONS // 2 :])
    return run
