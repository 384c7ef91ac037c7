"""Times competing calls in turns, so that a busy moment on the machine costs them all alike."""

import statistics
from collections.abc import Callable
from time import perf_counter

import torch

SAMPLE_SECONDS, FEWEST_ROUNDS = 0.01, 3


def median_seconds(
    calls: dict[str, Callable[[], object]], rounds: int, device: torch.device, seconds_each: float = 1.5
) -> dict[str, float]:
    """The median time of one call of each. A slow one leaves early, once it has been timed for `seconds_each`."""
    repeats = {}
    for name, call in calls.items():
        _seconds(call, 2, device)  # Compiles, and fills caches.
        repeats[name] = max(int(SAMPLE_SECONDS / _seconds(call, 1, device)), 1)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name, call in calls.items():
            if turn < FEWEST_ROUNDS or sum(samples[name]) * repeats[name] < seconds_each:
                # The previous entrant left the caches and the heap in its own state, which takes many calls to fade.
                _seconds(call, repeats[name], device)
                samples[name].append(_seconds(call, repeats[name], device))
    return {name: statistics.median(values) for name, values in samples.items()}


def _seconds(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    if device.type == "cpu":
        started = perf_counter()
        for _ in range(repeats):
            call()
        return (perf_counter() - started) / repeats
    stream = torch.cuda.current_stream(device)
    stream.synchronize()
    start = stream.record_event(torch.cuda.Event(enable_timing=True))
    for _ in range(repeats):
        call()
    end = stream.record_event(torch.cuda.Event(enable_timing=True))
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats
