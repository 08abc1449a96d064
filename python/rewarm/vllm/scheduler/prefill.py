"""What recomputing costs: the model's arithmetic, at the speed that the engine has shown."""

import statistics
import time
from collections import deque

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.perf import ExecutionContext, ModelMetrics

from rewarm.vllm.log import logger

# A smaller step spends its time reading the weights, which a recompute would share with others.
_TIMED_TOKENS = 256
_TIMED_STEPS = 7


class PrefillMeter:
    """Times the engine's steps.

    Until it has, it assumes that the model runs as fast as a bare matrix product. So it errs
    towards recomputing, which is what vLLM would do alone, and which gets the prefill measured.
    """

    def __init__(self, config: VllmConfig, operations_per_second: float) -> None:
        self._token_operations, self._context_operations = _operations(config)
        self._operation_seconds = deque([1 / operations_per_second], maxlen=_TIMED_STEPS)
        # The start of each step that is under way, and its operations if it is to be timed.
        self._steps: deque[tuple[float, float]] = deque(maxlen=config.max_concurrent_batches)
        self._last_end = 0.0

    @property
    def cost(self) -> tuple[float, float]:
        """The seconds of a token with no context, and what each token of context adds."""
        seconds = statistics.median_low(self._operation_seconds)
        return self._token_operations * seconds, self._context_operations * seconds

    @property
    def is_stepping(self) -> bool:
        """Whether a step is under way."""
        return bool(self._steps)

    def tokens_per_second(self, prompt_tokens: int) -> float:
        """The speed over a prompt of this length."""
        token_seconds, context_seconds = self.cost
        return 1 / (token_seconds + context_seconds * prompt_tokens / 2)

    def start_step(self, step: SchedulerOutput) -> None:
        """Notes a step that has just been scheduled."""
        self._steps.append((time.monotonic(), self._prefill_operations(step)))

    def end_step(self) -> None:
        """Notes the end of the oldest step."""
        if not self._steps:
            return
        (start, operations), now = self._steps.popleft(), time.monotonic()
        if operations:  # A step that was scheduled ahead starts when the one before it ends.
            self._operation_seconds.append((now - max(start, self._last_end)) / operations)
        self._last_end = now

    def _prefill_operations(self, step: SchedulerOutput) -> float:
        """The step's operations, or 0 if it is not mostly prefill."""
        tokens = step.num_scheduled_tokens
        if step.total_num_scheduled_tokens < max(_TIMED_TOKENS, 8 * len(tokens)):
            return 0
        if step.scheduled_encoder_inputs:
            return 0
        running = step.scheduled_cached_reqs
        starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        starts |= {it.req_id: it.num_computed_tokens for it in step.scheduled_new_reqs}
        context = sum(count * (starts.get(it, 0) + count / 2) for it, count in tokens.items())
        total: int = step.total_num_scheduled_tokens
        return float(total * self._token_operations + context * self._context_operations)


def _operations(config: VllmConfig) -> tuple[float, float]:
    """One worker's operations for a token, and for each token of its context, by vLLM's count."""

    def count(tokens: int, context: int) -> int:
        step = ExecutionContext()
        step.add(tokens, context, is_prefill=True)
        return int(model.get_num_flops(step))

    longest = config.model_config.max_model_len
    try:
        model = ModelMetrics(config)
        return max(1, count(2, 0) - count(1, 0)), (count(1, longest) - count(1, 0)) / longest
    except Exception as error:  # Any model's configuration passes through here.
        logger.info("rewarm: no prefill speed until one is measured: %r", error)
        return 1, 0
