"""Images: a chunk goes only as far as the encoder's budget for the step and its cache of embeddings allow."""

from mypy_extensions import i64

from dryserve.engines.features.settings import Encoder
from dryserve.engines.sequence import Step
from dryserve.engines.vllm.queue import FcfsQueue, Reason
from dryserve.engines.vllm.sequence import VllmSequence
from dryserve.workload.request import Image, Run


class EncoderCache:
    """Embeddings by their image's key. Those that no request holds stay until their room is needed, oldest first."""

    def __init__(self, tokens: i64) -> None:
        self.spare = tokens  # free, or held by nobody
        self._free = tokens
        self._holders: dict[int, int] = {}
        self._unheld: dict[int, int] = {}  # their tokens

    def has(self, image: Image) -> bool:
        return image.key in self._holders or image.key in self._unheld

    def make_room(self, tokens: i64) -> bool:
        if tokens > self.spare:
            return False
        while tokens > self._free:
            self._free += self._unheld.pop(next(iter(self._unheld)))
        return True

    def hold(self, image: Image, tokens: i64) -> None:
        holders = self._holders.get(image.key, 0)
        self._holders[image.key] = holders + 1
        if holders == 0:
            self.spare -= tokens
            self._free -= tokens - self._unheld.pop(image.key, 0)

    def let_go(self, image: Image, tokens: i64) -> None:
        self._holders[image.key] -= 1
        if self._holders[image.key] == 0:
            del self._holders[image.key]
            self._unheld[image.key] = tokens
            self.spare += tokens


class Images:
    """A chunk is tried with `fit`, and then scheduled with `take`."""

    def __init__(self, settings: Encoder, waiting: FcfsQueue, longest_chunk: i64, ahead: i64) -> None:
        """An EAGLE drafter needs the embeddings of `ahead` tokens after a chunk."""
        self.cache = EncoderCache(settings.cache)
        self._most: i64 = settings.budget
        self._largest: i64 = min(settings.budget, settings.cache)
        # vLLM would wait for ever with an image that it may not split and that no chunk holds. That one is split here.
        self._largest_whole: i64 = 0 if settings.splits else longest_chunk - ahead
        self._ahead = ahead
        self._budget: i64 = 0
        self._held: dict[VllmSequence, list[Image]] = {}  # in the prompt's order
        self._steps: dict[Step, list[VllmSequence]] = {}
        self._waiting = waiting
        self._reasons: dict[tuple[int, int, Run | None, bool], Reason] = {}
        self._skipped: dict[int, dict[VllmSequence, int]] = {}  # with their `skip`, by the image that stops them
        # What `fit` found.
        self._planned: list[Image] = []  # those that are not in the cache, repeats included
        self._encoded: list[Image] = []
        self._budget_left: i64 = 0
        self._obstacle: Image | None = None
        self._too_short = False

    def begin_pass(self) -> None:
        self._budget = self._most
        if self._reasons:
            for reason in self._reasons.values():
                if not reason.lifted:
                    self._waiting.lift(reason)
            self._reasons = {key: reason for key, reason in self._reasons.items() if reason.entries}

    def fit(self, sequence: VllmSequence, images: list[Image], computed: i64, tokens: i64) -> i64:
        """The tokens that it can go on with. As in vLLM, the cache is touched even if it then does not."""
        self._planned, self._encoded, self._budget_left = [], [], self._budget
        for image in images:
            if image.start >= computed + tokens + self._ahead:
                break
            if image.start + image.tokens <= computed:
                continue
            self._obstacle = image
            cut = computed <= image.start and computed + tokens < image.start + image.tokens
            self._too_short = cut and image.tokens <= self._largest_whole
            if self._too_short:
                return max(image.start - computed - self._ahead, 0)
            if not self._plan(sequence, image):
                return max(min(tokens, image.start - computed), 0)
        return tokens

    def take(self, sequence: VllmSequence) -> None:
        if self._encoded:
            sequence.encoding, self._budget = self._encoded, self._budget_left
            for image in self._planned:
                self._hold(sequence, image)

    def skip(self, head: VllmSequence, computed: i64) -> bool:
        """Skip a request that `fit` has stopped at an image's start, with all others that stand before such an image.

        The caller knows that they would all hit `computed` tokens for the rest of the pass.
        """
        image = self._obstacle
        if image is None or image.start != computed or image.tokens == 1 or (computed and self._ahead):
            return False
        key = (
            int(image.tokens),
            int(computed),
            head.request.text.at(computed - 1) if computed else None,
            self._too_short,
        )
        if key not in self._reasons:
            self._reasons[key] = Reason()
        self._waiting.skip(head, [self._reasons[key]])
        self._skipped.setdefault(image.key, {})[head] = head.skip
        return True

    def holds(self, sequence: VllmSequence) -> bool:
        return sequence in self._held

    def launch(self, step: Step, sequence: VllmSequence) -> None:
        self._steps.setdefault(step, []).append(sequence)

    def deliver(self, step: Step, overlap: bool) -> None:
        """Its requests let go of the images that they are past, counting the chunks that are still in flight."""
        if step not in self._steps:
            return
        for sequence in self._steps.pop(step):
            if sequence not in self._held:
                continue
            self._let_go(sequence, sequence.known() - 1 if overlap and sequence.in_flight else sequence.computed)
            if sequence.generated + 1 >= sequence.length and sequence in step.rows:
                self.release(sequence)  # in its turn, which the order of eviction shows

    def release(self, sequence: VllmSequence) -> None:
        if sequence.encoding is not None:
            for image in sequence.encoding:
                self._budget += self._size(image)
            sequence.encoding = None
        if sequence in self._held:
            self._let_go(sequence, sequence.input_tokens)

    def _plan(self, sequence: VllmSequence, image: Image) -> bool:
        for other in self._encoded:
            if other.key == image.key:
                self._planned.append(image)
                return True
        if self.cache.has(image):
            self._hold(sequence, image)
            return True
        size = self._size(image)
        if size > self._budget_left or not self.cache.make_room(size + self._budget - self._budget_left):
            return False
        self._budget_left -= size
        self._planned.append(image)
        self._encoded.append(image)
        return True

    def _hold(self, sequence: VllmSequence, image: Image) -> None:
        held = self._held.setdefault(sequence, [])
        if image not in held:
            held.append(image)
            held.sort(key=_start)
            self.cache.hold(image, self._size(image))
        if image.key in self._skipped:
            for other, skip in self._skipped.pop(image.key).items():
                if other.skip == skip:
                    self._waiting.recall(other)

    def _let_go(self, sequence: VllmSequence, passed: i64) -> None:
        held = self._held[sequence]
        while held and held[0].start + held[0].tokens <= passed:
            image = held.pop(0)
            self.cache.let_go(image, self._size(image))
        if not held:
            del self._held[sequence]

    def _size(self, image: Image) -> i64:
        return min(image.tokens, self._largest)


def _start(image: Image) -> int:
    return image.start
