"""The traps of speed, each with the evidence that makes it sure, and its remedy.

docs/profiling.md has a table of them, with these limits.
"""

from collections.abc import Iterator, Mapping, Sequence

from lapilli.engine import bindings
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.protocol import Binding
from lapilli.engine.runtime.monitor import FIRST_SEGMENT_NAME
from lapilli.profiling.counts import Advice, DeviceUse
from lapilli.profiling.evidence import CapturedCalls, Evidence
from lapilli.profiling.sites import Site, Via
from lapilli.profiling.units import size

WEIGHT_CHECK = "weight-check"
_MIB = 2**20
_OFTEN = 10
_MANY_SHAPES = 16  # inputs that are padded to a few sizes have fewer
_MANY_READS = 100
_MANY_PIPELINES = 256
# A wait is wasteful if it is for so little work, and for so small a result.
_FEW_DISPATCHES, _LITTLE_COST, _FEW_BYTES = 4, 1e8, 64
# A card does about so many operations while a byte crosses its bus, and more than so many while
# the host hashes one.
_COST_PER_BYTE_MOVED, _COST_PER_BYTE_HASHED = 1000, 100

Findings = Iterator[tuple[str, str]]  # the name of each trap, and what to say of it


def of_line(site: Site, evidence: Evidence) -> list[Advice]:
    """Return the advice for a line. What happens inside Lapilli's own models gets none."""
    if not site.place.line or site.via in (Via.MODELS, Via.ENGINE):
        return []
    rules = (_uploads, _round_trips, _reads, _captures, _repacks, _compiled_graphs)
    return [Advice(*found, *site.place) for rule in rules for found in rule(site.via, evidence)]


def of_engine(binding: Binding, *, is_observed: bool) -> Iterator[Advice]:
    device = binding.device
    default = bindings.default_for(device)
    if not (binding.runs_in_background or device.is_emulated or default.name == binding.name):
        yield Advice(
            "slow-binding",
            f"The script runs on the binding {binding.name!r}, but {default.reason}; leave the "
            f"binding to its default, {default.name!r}",
        )
    if is_observed:
        yield Advice(
            "traced",
            "LAPILLI_TRACE or LAPILLI_CHECK is set, so each op is waited for, and captured "
            "functions run op by op; unset it when speed matters",
        )


def of_rebuilding(pipelines: int) -> Iterator[Advice]:
    if pipelines >= _MANY_PIPELINES:
        yield Advice(
            "kompute-pipelines",
            f"Kompute builds {pipelines:,} pipelines for kernels that it has built before, since "
            "it needs one for each set of buffers; set LAPILLI_BINDING=direct",
        )


def of_devices(used: Sequence[DeviceUse], available: Sequence[Device]) -> Iterator[Advice]:
    gpu = next((device for device in available if not device.is_software), None)
    if gpu is not None and used and all(use.type == "cpu" for use in used):
        yield Advice(
            "software-driver",
            f"The script runs on the software driver {used[0].device}, though there is a GPU, "
            f"{gpu.name}; name no device in the script or in LAPILLI_DEVICE",
        )


def _uploads(via: Via, evidence: Evidence) -> Findings:
    """PyTorch's inputs must cross the bus in each call, and a new session's weights must too."""
    only_makes_sessions = via is Via.ONNX and not evidence.calls_captured_code
    if via is Via.TORCH or only_makes_sessions:
        return
    operands = [each for each in evidence.repeated_operands.values() if each.count >= _OFTEN]
    matrices = [each for each in evidence.repeated_matrices.values() if each.count >= _OFTEN]
    arrays = operands + matrices
    total = sum(each.nbytes for each in arrays)
    if total < _MIB:
        return
    if len(arrays) == 1:
        (array,) = arrays
        what, them = f"{size(array.nbytes / array.count)} array {array.count:,} times", "it"
    else:
        what, them = f"{len(arrays):,} arrays up to {max(a.count for a in arrays):,} times", "them"
    remedy = f"upload {them} once with lp.matrix"
    if via is Via.ONNX:
        remedy += ", and feed the matrix"
    elif not operands:
        remedy = "make the matrix once, before the loop, and keep it"
    yield "repeated-upload", f"uploads the same {what}, {size(total)} in all; {remedy}"


def _round_trips(via: Via, evidence: Evidence) -> Findings:
    trips = evidence.round_trips
    if trips.count < _OFTEN or trips.nbytes < _MIB:
        return
    if via is Via.DIRECT:
        remedy = "keep the Matrix that was read, and use that"
    elif via is Via.ONNX:
        remedy = "leave them on the device with run_with_ort_values or run_with_iobinding"
    elif evidence.cost < _COST_PER_BYTE_MOVED * trips.nbytes:
        remedy = (
            "torch.compile moves every input and output, so compile the whole computation as one "
            "graph, or use TextGenerator, or matrices and lp.capture"
        )
    else:
        return
    what = f"{trips.count:,} results that had been read back, {size(trips.nbytes)} in all"
    yield "round-trip", f"uploads {what}; {remedy}"


def _reads(via: Via, evidence: Evidence) -> Findings:
    reads, waits, again = evidence.reads, evidence.waits, evidence.rereads.again.count
    if via is not Via.DIRECT:
        return
    if again >= _MANY_READS and 2 * again >= reads.count:
        yield (
            "piecewise-read",
            f"reads {again:,} times from a matrix that it has just read; read the whole once "
            "with numpy(), and use that array",
        )
    elif (
        min(waits, reads.count) >= _MANY_READS
        and reads.nbytes <= _FEW_BYTES * reads.count
        and evidence.dispatches_waited_for <= _FEW_DISPATCHES * waits
        and evidence.cost_waited_for <= _LITTLE_COST * waits
    ):
        yield (
            "read-in-loop",
            f"waits for the device {waits:,} times, each time for a few small ops and "
            f"{size(reads.nbytes / reads.count)}; keep the values in a matrix, choose with "
            "ops.where, and read once after the loop",
        )


def _captures(via: Via, evidence: Evidence) -> Findings:
    for name, calls in evidence.captured.items():
        if via is Via.DIRECT:
            yield from _recordings(name, calls)
            yield from _costly_calls(name, calls)
        elif name == FIRST_SEGMENT_NAME:
            # A later segment's shapes may depend on values, which padding would not change.
            yield from _front_end_recordings(via, calls)


def _recordings(name: str, calls: CapturedCalls) -> Findings:
    """A recording pays where it is replayed, so a good share of the calls must have made one."""
    if calls.made_anew >= _OFTEN and 4 * calls.made_anew >= calls.calls:
        yield (
            "capture-in-loop",
            f"records {name} {calls.recordings:,} times, since it is captured anew each time; "
            "call lp.capture once, before the loop, and keep what it returns",
        )
    for kind, trap, remedy in _RECORDINGS:
        if _is_recorded_often(calls, kind):
            often = f"{calls.recordings_for(kind):,} times in {calls.calls:,} calls"
            reason = _commonest(calls.causes[kind])
            yield trap, f"records {name} again {often}, because {reason}; {remedy}"


def _is_recorded_often(calls: CapturedCalls, kind: str) -> bool:
    """Whether half of the calls, and many, record again for one kind of cause.

    Each process must record even a few padded sizes for itself, so shapes count in one process.
    """
    count = calls.recordings_for(kind)
    is_many = calls.peak_new_shapes >= _MANY_SHAPES if kind == "shape" else count >= _OFTEN
    return is_many and 2 * count >= calls.calls


def _commonest(counts: Mapping[str, int]) -> str:
    return max(counts, key=counts.__getitem__)


_RECORDINGS = (
    ("number", "changing-number", "pass it as a Matrix or, if it is a size, keep to a few"),
    ("shape", "changing-shape", "pad it to a few sizes"),
    (
        "argument",
        "changing-argument",
        "pass the same object each time, and what changes as a Matrix",
    ),
    (
        "name",
        "changing-name",
        "update a matrix in place, as in `w -= step`, and pass a number that changes as a Matrix",
    ),
    ("module", "changing-module", "keep what changes in a matrix, and write to that in place"),
)


def _front_end_recordings(via: Via, calls: CapturedCalls) -> Findings:
    if _is_recorded_often(calls, "shape"):
        shapes = calls.recordings_for("shape")
        yield (
            "changing-shape",
            f"records the model again {shapes:,} times in {calls.calls:,} calls, because its "
            "inputs have new shapes; pad them to a few sizes",
        )
    if via is Via.ONNX and calls.made_anew >= _OFTEN and 4 * calls.made_anew >= calls.calls:
        yield (
            "capture-in-loop",
            f"records the model {calls.recordings:,} times, since its session is a new one "
            "each time; make the InferenceSession once, before the loop",
        )


def _costly_calls(name: str, calls: CapturedCalls) -> Findings:
    if calls.uncaptured >= _OFTEN:
        yield (
            "uncaptured-call",
            f"runs {name} uncaptured {calls.uncaptured:,} times, because it writes to memory that "
            "an argument shares with another, or with a weight; pass that memory only once",
        )
    if calls.calls >= _OFTEN and sum(calls.hashed.values()) >= _MIB * calls.calls:
        largest = _commonest(calls.hashed)
        nbytes = calls.hashed[largest]
        yield (
            "hashed-data",
            f"hashes {size(nbytes / calls.calls)} in each of {calls.calls:,} calls of {name}, "
            f"which can reach `{largest}`; upload the data once with lp.matrix, and let the "
            "function use only the matrix",
        )
    same = calls.same_arguments
    if same.count > _OFTEN and same.nbytes >= 8 * _MIB * same.count:
        yield (
            "copied-argument",
            f"passes the same matrices to {name} in {same.count:,} calls, each of which "
            f"copies {size(same.nbytes / same.count)}; let the function close over them",
        )


def _repacks(via: Via, evidence: Evidence) -> Findings:
    displaced, unkept = evidence.displaced_repacks, evidence.unkept_repacks
    if displaced.most.count >= _OFTEN:
        remedy = "run all calls of one shape together"
        if via in (Via.DIRECT, Via.LAYERS):
            remedy += ", or give each shape its own copy of the weight"
        yield (
            "alternating-repack",
            f"repacks unchanged weights {displaced.again.count:,} times, "
            f"{size(displaced.again.nbytes)} in all, since calls that need different layouts "
            f"take turns; {remedy}",
        )
    if unkept.most.count >= _OFTEN:
        yield (
            "unkept-repack",
            f"repacks unchanged weights {unkept.again.count:,} times, {size(unkept.again.nbytes)} "
            "in all, since over three quarters of the memory budget would be in use if they were "
            "kept; delete matrices, use 16-bit weights, or raise LAPILLI_MEMORY_LIMIT if it is set",
        )


def _compiled_graphs(via: Via, evidence: Evidence) -> Findings:
    breaks, checks = evidence.graph_breaks, evidence.weight_checks
    if (count := sum(breaks.values())) >= _OFTEN:
        reason, remedy = _explain_break(_commonest(breaks))
        yield (
            "graph-break",
            f"breaks torch.compile's graph {count:,} times ({reason}), and each break waits for "
            f"the device and moves tensors both ways; {remedy}",
        )
    is_hidden = evidence.cost >= _COST_PER_BYTE_HASHED * checks.nbytes  # by the device's work
    if checks.count >= _OFTEN and checks.nbytes >= 1024 * _MIB and not is_hidden:
        yield (
            WEIGHT_CHECK,
            f"hashes the model's weights {checks.count:,} times, {size(checks.nbytes)} in all, and "
            "they never changed; compile with options={'frozen': True}",
        )


def _explain_break(reason: str) -> tuple[str, str]:
    """Return the reason for a graph break in plain words, and its remedy.

    Dynamo describes most breaks in a phrase. For these, it gives the name of one of its functions.
    """
    remedy = "take it out of the compiled code"
    if reason.startswith("generic_jump"):
        value = "a tensor's value" if "Tensor" in reason else "a value that Dynamo cannot know"
        return f"a branch depends on {value}", f"choose with torch.where, or {remedy}"
    plain = {
        "step_unsupported": "Dynamo cannot trace this line",
        "comprehension_graph_break": "Dynamo cannot trace a part of this comprehension",
    }
    return plain.get(reason, reason), remedy
