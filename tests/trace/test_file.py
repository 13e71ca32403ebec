import json
import os
import struct
import tracemalloc
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import lapilli as lp
from lapilli.trace.analysis import show
from lapilli.trace.format import schema
from tests.trace import frames, programs
from tests.trace.programs import names, random

VERSION_1 = Path(__file__).parent / "data" / "version-1.lptrace"
STORED = VERSION_1.read_bytes()
FUZZ = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def with_header(data, **changes):
    keys = ("magic", "version", "ending", "length")
    fields = dict(zip(keys, struct.unpack_from("<8sIIQ", data), strict=True)) | changes
    header = struct.pack("<8sIIQ", *fields.values())
    return header + struct.pack("<I", zlib.crc32(header)) + data[28:]


def test_a_file_of_version_1_still_opens_and_replays(one_engine):
    trace = lp.Trace.load(VERSION_1)
    assert names(trace) == ["linear", "layer_norm", "multiply", "add"]
    assert trace.ops[1].dispatches[0].push_constants["eps"] == np.float32(1e-5)
    report = trace.check()
    assert ([op.index for op in report.failures], len(report.passed)) == ([1], 3)
    assert trace.replay(one_engine).check().ok


def test_a_file_of_version_2_opens_with_each_write_in_place(one_engine, reloaded):
    stored = lp.Trace.load(VERSION_1.with_stem("version-2"))
    expected = np.zeros((128, 8), np.float32)
    expected[[3, 90, 127]] = [[1], [2], [3]]
    for trace in (stored, reloaded(stored), stored.replay(one_engine)):
        assert np.array_equal(trace.ops[-1].inputs[0].numpy(), expected)
        assert len(trace.check().passed) == 4


def test_a_damaged_patch_is_a_format_error():
    data = VERSION_1.with_stem("version-2").read_bytes()
    start = data.index(b"PTCH") + 16
    end = start + struct.unpack_from("<Q", data, start - 12)[0]
    for at in (0, 8, 14, 16):  # its base, its count of runs, and one's start and length
        changes = bytearray(data[start:end])
        changes[at] ^= 0xFF
        checksum = struct.pack("<I", zlib.crc32(data[start - 16 : start - 4] + changes))
        with pytest.raises(lp.FormatError, match=r"^(?!.*checksum)"):
            lp.Trace.load(data[: start - 4] + checksum + changes + data[end:])


def test_a_file_that_has_winograds_tile_as_an_attribute_declares_it_now(one_engine, reloaded):
    stored = lp.Trace.load(VERSION_1.with_stem("version-1-winograd"))
    for trace in (stored, reloaded(stored), stored.replay(one_engine, same_kernels=True)):
        assert [op.arithmetic for op in trace.ops] == [{"winograd": 4}] * 2
        assert "winograd" not in str([op.attributes for op in (*trace.ops, *trace.ops[1].parts)])
        assert len(trace.check().passed) == 2
    plain = stored.replay(one_engine)
    assert [op.arithmetic for op in plain.ops] == [{}, {}]
    assert len(stored.diff(plain).passed) == 2
    undeclared = frames.edited(stored.reduce(0), b"LOWR", ["arithmetic"], {})
    assert lp.Trace.load(undeclared).check().failures  # its huge pixel needs the wider bound


def test_an_arithmetic_that_is_not_known_here_leaves_its_op_unchecked(healthy):
    report = lp.Trace.load(frames.edited(healthy, b"LOWR", ["arithmetic"], {"new": 1})).check()
    assert "arithmetic new" in report.reasons[report.unchecked[0].index]


def test_a_trace_is_saved_over_the_file_that_it_was_loaded_from(tmp_path, monkeypatch):
    def as_on_windows(source, target, replace=os.replace):
        assert all(container._file.name != str(target) for container in containers)
        replace(source, target)

    path = tmp_path / "run.lptrace"
    path.write_bytes(STORED)
    loaded = [lp.Trace.load(path) for _ in range(2)]
    containers = [trace.ops[0].inputs[0].value.frame.container for trace in loaded]
    monkeypatch.setattr(os, "replace", as_on_windows)
    loaded[0].save(path, values="inputs")
    assert [len(trace.check().passed) for trace in loaded] == [3, 3]
    assert lp.Trace.load(path).ops[0].inputs[0].has_value


def test_everything_survives_saving_and_loading(healthy, reloaded):
    again = reloaded(reloaded(healthy))
    assert json.dumps(show.document(again.log, again.ops)) == json.dumps(
        show.document(healthy.log, healthy.ops)
    )
    assert again.ops[2].attributes == healthy.ops[2].attributes
    assert_array_equal(programs.result(again), programs.result(healthy))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "bool"])
def test_every_element_type_is_stored(one_engine, reloaded, dtype):
    x = one_engine.matrix(random(3, 5) * 2, dtype)
    with one_engine.record() as trace:
        x[::-1].astype("float32")
    stored = reloaded(trace).ops[0].inputs[0].numpy()
    assert (stored.dtype, stored.tobytes()) == (x.dtype, x.numpy()[::-1].tobytes())


def test_numbers_and_names_that_json_lacks_are_stored(one_engine, reloaded):
    x, numbers = one_engine.matrix(random(8)), [float("nan"), float("-inf"), 10**30, -0.0]
    with one_engine.record() as trace, one_engine.scope("caf\udce9"):
        for number in numbers:
            x + number
        x[:0] + 1
    again = reloaded(trace)
    assert [repr(op.attributes["b"]) for op in again.ops[:4]] == list(map(repr, numbers))
    assert (again.ops[0].scope, len(again.check().passed)) == ("caf\\udce9", 5)


def test_equal_contents_and_views_are_stored_once(one_engine, tmp_path):
    array = random(256, 256)
    with one_engine.record() as trace:
        for _ in range(3):
            y = one_engine.matrix(array) * 1.0
        y.T[:1] + 1
        y[5] + 1
    trace.save(tmp_path / "t")
    assert array.nbytes < (tmp_path / "t").stat().st_size < 1.3 * array.nbytes


def test_a_stripped_file_has_none_of_the_values(healthy, tmp_path):
    weight, result = healthy.ops[0].inputs[1].numpy().tobytes(), programs.result(healthy).tobytes()
    found = {}
    for values in ("all", "inputs", "none"):
        healthy.save(tmp_path / values, values=values)
        found[values] = [part[:32] in (tmp_path / values).read_bytes() for part in (weight, result)]
    assert found == {"all": [True, True], "inputs": [True, False], "none": [False, False]}


def test_a_trace_can_be_saved_over_its_own_file(healthy, tmp_path):
    healthy.save(tmp_path / "t")
    lp.Trace.load(tmp_path / "t").save(tmp_path / "t")
    assert lp.Trace.load(tmp_path / "t").check().ok


def test_a_file_that_changes_while_it_is_open_is_not_misread(one_engine, tmp_path):
    with one_engine.record() as trace:
        one_engine.matrix(random(256, 256)) * 1.0
    trace.save(tmp_path / "t")
    opened = lp.Trace.load(tmp_path / "t")
    with (tmp_path / "t").open("r+b") as file:
        file.write(bytes(200_000))
    with pytest.raises(lp.FormatError, match="changed after it was opened"):
        opened.check()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04" + bytes(99), "not a Lapilli trace"),
        (with_header(STORED, version=3), "newer Lapilli.*version 3.*upgrade"),
        (with_header(STORED, length=2**62), "cut short"),
        (with_header(STORED, ending=9), "damaged"),
        (STORED + b"more", "damaged: 4 bytes follow its end"),
        (frames.assemble([(b"CALL", b'{"scalars":{"a":' + b"[" * 200_000)]), "damaged"),
    ],
    ids=["empty", "foreign", "newer", "long", "ending", "trailing", "nested"],
)
def test_a_bad_file_is_refused_with_its_cause(data, message):
    with pytest.raises(lp.FormatError, match=message):
        lp.Trace.load(data)


def test_a_half_written_frame_after_a_crash_is_passed_over():
    trace = lp.Trace.load(with_header(STORED, ending=0) + b"DATA\xff\xff")
    assert (len(trace.ops), trace.complete) == (4, False)


def test_a_kind_of_frame_from_a_later_release_is_passed_over(healthy):
    assert lp.Trace.load(frames.assemble([*frames.frames_of(healthy), (b"NEW!", b"?")])).check().ok


def test_a_large_file_is_judged_in_little_memory(tmp_path):
    data = frames.assemble([(b"DATA", bytes(40 * 2**20)), (b"CALL", bytes(20 * 2**20))])
    (tmp_path / "t").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(lp.FormatError, match="larger than"):
            lp.Trace.load(tmp_path / "t")
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


@FUZZ
@given(st.integers(1, len(STORED) - 1))
def test_a_file_cut_anywhere_says_that_it_is_cut(length):
    with pytest.raises(lp.FormatError, match="cut short"):
        lp.Trace.load(STORED[:length])


@FUZZ
@given(st.integers(8, 60) | st.integers(8, len(STORED) - 1), st.integers(1, 255))
def test_any_changed_byte_says_that_the_file_is_damaged(place, flipped):
    data = bytearray(STORED)
    data[place] ^= flipped
    with pytest.raises(lp.FormatError, match="damaged"):
        lp.Trace.load(bytes(data))


@pytest.mark.parametrize(
    ("kind", "path", "value", "message"),
    [
        (b"LOWR", ["inputs", 0, "strides", 0], 10**6, "reaches past its storage"),
        (b"LOWR", ["inputs", 0, "strides", 0], -1000, "outside any storage"),
        (b"LOWR", ["inputs", 0, "shape"], [2**20, 2**20, 1], "too large"),
        (b"LOWR", ["outputs", 0, "strides", 0], 0, "overlaps itself"),
        (b"LOWR", ["launches", 0, "bindings", 0, "slot"], 99, "a binding has no buffer"),
        (b"CALL", ["inputs", 0, 4], 1, "does not fit its values"),
        (b"CALL", ["lowering"], 28, "no lowering at byte 28"),
        (b"DONE", ["timings"], [], "timings and dispatches differ"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(healthy, kind, path, value, message):
    with pytest.raises(lp.FormatError, match=f"damaged.*{message}"):
        lp.Trace.load(frames.edited(healthy, kind, path, value))


FRAMES = frames.frames_of(lp.Trace.load(STORED))
PLACES = [
    (place, path)
    for place, (kind, payload) in enumerate(FRAMES)
    if kind in frames.JSON_KINDS
    for path in frames.paths(json.loads(payload))
    if not {"push", "push_types", "constants", "constant_ids"} & {*path[:-1]} or path[-1] == 0
]
ODD = [None, True, 0, 1, -1, 3, 28, 2**31, 2**32 - 1, 2**63 - 1, 2**70, 0.5, 1e300, "", "add"]
ODD += ["int32", "\x1b[2J", [], [0], [[]], [None], [1, 1, 1], {}, {"float": "nan"}, {"text": "x"}]


@FUZZ
@given(st.sampled_from(PLACES), st.sampled_from(ODD))
def test_any_value_anywhere_gives_a_result_or_a_lapilli_error(tmp_path_factory, place, value):
    try:
        trace = lp.Trace.load(frames.with_value(FRAMES, *place, value))
    except lp.FormatError:
        return
    output, other = tmp_path_factory.getbasetemp() / "fuzzed", lp.Trace.load(STORED)
    reports = [trace.check(), trace.diff(other), other.diff(trace)]
    printed = [trace, trace.show(dispatches=True), *reports]
    assert "\x1b" not in "".join(map(str, printed))
    documents = [show.document(trace.log, trace.ops), *(r.document() for r in reports)]
    json.dumps(documents, allow_nan=False)
    for write in (trace.save, trace.export, trace.view, trace.script):
        with suppress(lp.LapilliError):
            write(output)


def test_an_attribute_that_json_cannot_hold_keeps_only_its_text():
    stored = schema.decode_attributes(schema.encode_attributes({"a": (1, {2}), "b": np.float32(2)}))
    assert stored == {"a": (1, schema.Opaque("{2}")), "b": 2.0}
