"""A replica's GPUs as a row of stages, through which steps pass in order."""

from mypy_extensions import i64


class Pipeline:
    def __init__(self, stages: i64) -> None:
        self.stages = stages
        self.free_at = 0  # of the first stage
        self._later_free_at = [0] * (stages - 1)

    def run(self, ready_at: int, duration: i64) -> tuple[int, int]:
        """When a step starts and ends. Each stage takes an equal share of its duration."""
        start = max(ready_at, self.free_at)
        share = duration if self.stages == 1 else duration // self.stages
        end = self.free_at = start + int(duration - share * (self.stages - 1))
        for stage, free_at in enumerate(self._later_free_at):
            end = self._later_free_at[stage] = max(end, free_at) + int(share)
        return start, end
