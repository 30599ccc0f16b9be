"""Times a case beside its peers, and judges it against its target. All times are in µs."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

Call = Callable[[], object]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.half, "fp64": torch.double}
LOOP_TIME = {"cuda": 30_000, "cpu": 100_000}


@dataclass
class Result:
    name: str
    metric: str
    floor: float | None
    times: dict[str, dict[str, float]] = field(default_factory=dict)  # by contender, then metric
    limit: float | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by contender
    memory_limit: float | None = None

    def time(self, contender: str = "apex") -> float:
        return self.times[contender][self.metric]

    @property
    def best_peer(self) -> str | None:
        return min((name for name in self.times if name != "apex"), key=self.time, default=None)

    def peer_limit(self, speedup: float, slack: float = 0) -> float:
        """The most that we may take to be `speedup` times as fast as the best peer."""
        if self.best_peer is None:
            return float("inf")
        return max(
            self.time(self.best_peer) / speedup, self.time(self.best_peer) + slack if slack else 0
        )

    @property
    def memory_share(self) -> float | None:
        """Our peak memory over that of the peer that needs least."""
        peers = [peak for name, peak in self.peak_bytes.items() if name != "apex"]
        return self.peak_bytes["apex"] / min(peers) if peers else None

    @property
    def missed(self) -> bool:
        too_large = self.memory_limit is not None and (self.memory_share or 0) > self.memory_limit
        return too_large or (self.limit is not None and self.time() > self.limit)


Limit = Callable[[Result], float]


def level_with_peers(result: Result) -> float:
    return result.peer_limit(1 / 1.03, slack=2)


def within_host_allowance(result: Result) -> float:
    return result.peer_limit(1 / 1.15)


@dataclass
class Case:
    """
    Attributes:
        contenders: By name, a function that sets the contender up and returns the call to time.
            Ours is "apex", and its set-up checks its result.
        floor_bytes: The fewest bytes that the operation must move.
        metric: "wall" or "device": the time that the target and the ratios speak of.
        limit: The most time that meets the target, given the measurements.
        memory_limit: The largest share of a peer's peak GPU memory that meets the target. Peaks
            are measured only if there is one.
        takes_turns: The contenders' loops alternate, for calls that are bound by the host, whose
            speed can double from one second to the next. On the CPU they always do.
    """

    name: str
    contenders: dict[str, Callable[[], Call]]
    floor_bytes: int | None = None
    metric: str = "wall"
    limit: Limit | None = None
    memory_limit: float | None = None
    takes_turns: bool = False


def _wall(call: Call, count: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def _device(call: Call, count: int, wall: float) -> float:
    """Queues the calls behind a spinning kernel, so that the GPU never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(3000 * (min(wall, 2000) * count + 200)))  # cycles; 1.5x at 2 GHz
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / count


def measure(call: Call, device: str, metric: str) -> dict[str, float]:
    """Medians over loops of calls. The metric that is not the case's own gets a single loop."""
    _wall(call, 2, device)
    count = min(max(int(LOOP_TIME[device] / _wall(call, 2, device)), 2), 200)

    def median(name: str, loop: Callable[[], float]) -> float:
        return statistics.median(loop() for _ in range(5 if name == metric else 1))

    times = {"wall": median("wall", lambda: _wall(call, count, device))}
    if device == "cuda":
        queued = min(count // 3 + 1, 40)
        times["device"] = median("device", lambda: _device(call, queued, times["wall"]))
    return times


def _in_turns(calls: dict[str, Call], device: str) -> dict[str, dict[str, float]]:
    turns = 11
    slowest = max(min(_wall(call, 2, device) for _ in range(2)) for call in calls.values())
    count = max(int(LOOP_TIME[device] / turns / slowest), 10 if device == "cuda" else 2)
    loops = [{name: _wall(calls[name], count, device) for name in calls} for _ in range(turns)]
    return {name: {"wall": statistics.median(loop[name] for loop in loops)} for name in calls}


def _with_peak(set_up: Callable[[], Call], metric: str) -> tuple[dict[str, float], int]:
    """Also returns the most GPU memory in use during the calls, with all that the set-up holds."""
    gc.collect()  # or the last contender's model would count
    call = set_up()
    torch.cuda.reset_peak_memory_stats()
    return measure(call, "cuda", metric), torch.cuda.max_memory_allocated()


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written per µs, in a copy far larger than any cache."""
    source = torch.rand(2**29 if device == "cuda" else 2**27, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: target.copy_(source), device, "wall")["wall"]


def run(case: Case, device: str, bandwidth: float, skipped_peers: list[str]) -> Result:
    floor = case.floor_bytes / bandwidth if case.floor_bytes else None
    result = Result(case.name, case.metric if device == "cuda" else "wall", floor)
    result.memory_limit = case.memory_limit
    waiting: dict[str, Call] = {}  # for their turns; others are timed alone in the memory
    for name, set_up in case.contenders.items():
        if name in skipped_peers:
            continue
        torch.manual_seed(0)
        try:
            if case.takes_turns or device == "cpu":
                call = set_up()
                call()
                waiting[name] = call
            elif case.memory_limit is not None:
                result.times[name], result.peak_bytes[name] = _with_peak(set_up, result.metric)
            else:
                result.times[name] = measure(set_up(), device, result.metric)
        except Exception as error:
            if name == "apex":
                raise
            print(f"{name} cannot run {result.name}: {str(error)[:80]!r}")
        gc.collect(1)
    if waiting:
        result.times = _in_turns(waiting, device)
    result.limit = case.limit(result) if case.limit else None
    return result


HEADER = f"{'case':46}{'wall':>9}{'device':>9}{'floor':>9}{'share':>6}{'target':>9}  best peer"


def format_row(result: Result) -> str:
    def cell(value: float | None) -> str:
        return f"{value:9.1f}" if value and value < float("inf") else f"{'-':>9}"

    ours = result.times["apex"]
    row = f"{result.name:46}{cell(ours['wall'])}{cell(ours.get('device'))}{cell(result.floor)}"
    row += f"{result.floor / result.time():6.0%}" if result.floor else f"{'-':>6}"
    row += cell(result.limit)
    if peer := result.best_peer:
        row += f"  {peer} {result.time(peer):.1f}, {result.time(peer) / result.time():.2f}x"
    if result.peak_bytes:
        row += f"; {result.peak_bytes['apex'] / 2**30:.1f} GiB"
        row += f", {result.memory_share:.2f}x the memory" if result.memory_share else ""
    return row + ("  MISSED" if result.missed else "")
