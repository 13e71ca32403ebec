"""The tuner and its file, on an op whose lowerings are known to be slow, fast and wrong."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lapilli as lp
from lapilli import ops
from lapilli.conformance import runner
from lapilli.conformance.model_calls import quantized
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, Op
from lapilli.engine.lowering import tuner, tuning
from lapilli.engine.lowering.target import Target
from lapilli.engine.lowering.tuning import TuningFile
from lapilli.engine.lowering.tuning_migration import FIRST_KERNELS
from lapilli.ops.case import Case, Input
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.quantized.formats import FORMATS
from tests.engine.profiles import CARD

VERSION_1 = (Path(__file__).parent / "data" / "tuning-v1.json").read_bytes()
SECONDS = {"first": 2.0, "second": 1.0, "wrong": 0.1, "idle": 0.1}
QUICK = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def lower_doubled(b, x, y):
    way = b.choose("way", list(SECONDS))
    if way == "wrong":
        strided.copy(b, x, y)
    elif way != "idle":  # that one writes nothing, and must not pass on its predecessor's result
        FUNCTIONS["add"].lower(b, x, x, y)


DOUBLED = Op(Contract("doubled", lambda x: x, lambda x: Expected(2.0 * x)), lower_doubled)


def doubled(x):
    return apply(DOUBLED, (x,))[0]


def way_taken(size=100, **options):
    with lp.Engine(binding="direct") as engine:
        x = engine.matrix(np.ones(size))
        assert (doubled(x).numpy() == 2).all()
        sku = engine.plan(doubled, lp.Spec(size), **options).sku
        assert engine.memory().live_bytes < 8 * size  # the tuner's scratch is gone
        return sku.split("way=")[1].split("]")[0]


@pytest.fixture
def file(tmp_path, monkeypatch, one_engine):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("LAPILLI_TUNE", raising=False)
    (tmp_path / "tuning").mkdir()
    return TuningFile(one_engine.device, "direct").path


@pytest.fixture
def timed(monkeypatch):
    """Stands in for the clock, and lists the lowerings that were timed."""
    ways = []

    def time(self, recipe):
        ways.append(recipe.choices["way"])
        return SECONDS[ways[-1]]

    monkeypatch.setattr(tuner._Trial, "time", time)
    return ways


def tune(monkeypatch):
    monkeypatch.setenv("LAPILLI_TUNE", "on")
    with pytest.warns(UserWarning, match="gave a wrong result|is ignored") as warned:
        way = way_taken()
    monkeypatch.delenv("LAPILLI_TUNE")
    return way, " ".join(str(warning.message) for warning in warned)


def test_the_fastest_right_lowering_wins_and_is_remembered(file, timed, monkeypatch):
    assert (way_taken(), timed, file.exists()) == ("first", [], False)
    way, warnings = tune(monkeypatch)
    assert (way, set(timed)) == ("second", {"first", "second"})
    assert "way=wrong" in warnings
    assert "way=idle" in warnings
    timed.clear()
    assert (way_taken(128), way_taken(129), timed) == ("second", "first", [])
    assert way_taken(prefer="portable") == "first"
    monkeypatch.setenv("LAPILLI_TUNE", "off")
    assert way_taken() == "first"


def test_a_rival_within_the_noise_does_not_replace_the_default(file, timed, monkeypatch):
    monkeypatch.setitem(SECONDS, "second", 1.99)
    assert tune(monkeypatch)[0] == "first"


def test_tuning_a_real_op_leaves_its_operands_and_the_trace_alone(file, binding, monkeypatch):
    monkeypatch.setenv("LAPILLI_TUNE", "on")
    with lp.Engine(binding=binding) as engine, engine.record("none") as trace:
        x, weight = engine.matrix(np.ones((4, 8))), engine.matrix(np.ones((4, 8)))
        assert (ops.linear(x, weight).numpy() == 8).all()
    assert len(trace.ops) == 1
    (key,) = tuning.parse(TuningFile(engine.device, binding).path.read_bytes())
    assert key.startswith("linear float32[4x8] float32[4x8]")


def test_an_op_whose_every_lowering_is_wrong_is_an_error(file, monkeypatch):
    monkeypatch.setitem(globals(), "SECONDS", {"wrong": 0.1, "idle": 0.1})
    monkeypatch.setenv("LAPILLI_TUNE", "on")
    with (
        pytest.warns(UserWarning, match="wrong"),
        pytest.raises(lp.CheckError, match="every lowering"),
    ):
        way_taken()
    assert not file.exists()


def test_a_lowering_that_fails_its_first_use_check_is_never_run(file, timed, monkeypatch):
    monkeypatch.setenv("LAPILLI_TUNE", "on")
    with lp.Engine(binding="direct") as engine:
        x = engine.ones(100)
        engine.core.planner.faulty_features = lambda r, *_: {r.choices["way"]} - {"first"}
        assert (doubled(x).numpy() == 2).all()
    assert set(timed) == {"first"}


class Recorder:
    """A runner for a card that runs nothing, and lists the inputs of each launch."""

    def __init__(self, card, room=2**40):
        self.device, self.target, self.launches = CARD[card], Target.of(CARD[card]), []
        self._room = room

    def upload(self, array, op):
        self._room -= array.nbytes
        if self._room < 0:
            raise lp.OutOfMemoryError("full")
        return array.view()  # another storage, at no cost in memory

    def launch(self, recipe, storages, scalars):
        self.launches.append(storages)

    def wait(self):
        pass


def timed_launches(case, recorder):
    recipe = next(runner.recipes(runner.request_of(None, case), recorder.target))
    inputs = [view and view._replace(offset=0) for view in recipe.inputs]
    trial = tuner._Trial(recorder, recipe, inputs)
    trial.copy_weights(recipe)
    trial.time(recipe)
    return recorder.launches


def cached_attention(keys=1024):
    cache = [Input((2, 2, keys, 16))] * 2
    return Case("attention", Input((2, 4, 1, 16)), *cache, key_lengths=Input((2,), "int32"))


def test_attention_is_timed_over_a_cache_that_is_mostly_full():
    lengths = timed_launches(cached_attention(), Recorder("amd-rdna3"))[0][4]
    assert 512 < lengths.min() <= lengths.max() <= 1024


def test_a_quantised_product_is_tried_on_weights_that_are_not_zero():
    words = timed_launches(quantized("q6_k", 1, 256, 8), Recorder("amd-rdna3"))[0][1]
    weights, _ = FORMATS["q6_k"].values(words.reshape(8, -1), 256)
    assert 0.01 < weights.std() < 0.04


MATRIX_VECTOR = Case("linear", Input((1, 1024)), Input((1024, 1024)))


def test_no_weight_is_read_again_until_twice_the_cache_has_been():
    recorder = Recorder("amd-rdna3")
    launches = timed_launches(MATRIX_VECTOR, recorder)
    weights = [id(storages[1]) for storages in launches]
    count = len(set(weights))
    assert count * launches[0][1].nbytes >= 2 * recorder.target.cache_bytes >= 2**28
    assert weights == weights[:count] * 2  # one pass to build and repack, and one that is timed


def test_a_nearly_full_card_is_tuned_on_fewer_copies():
    launches = timed_launches(MATRIX_VECTOR, Recorder("amd-rdna3", room=42 * 2**20))
    assert len({id(storages[1]) for storages in launches}) == 5


def test_the_copies_of_a_weight_run_on_a_device_and_are_freed(file, monkeypatch):
    with lp.Engine(binding="direct") as engine:
        runtime = engine._runtime
        runtime.target = replace(runtime.target, cache_bytes=2**17)
        case = Case("linear", Input((1, 128)), Input((128, 128)))
        default = next(runner.recipes(runner.request_of(None, case), runtime.target))
        winner = tuner.tune(runtime, default, lambda recipe: recipe.choices == default.choices)
        memory = engine.memory()
    assert 0 < winner.seconds < np.inf
    assert (memory.peak_bytes >= 2**18, memory.live_bytes) == (True, 0)


def test_a_winner_that_was_timed_over_no_keys_is_kept_in_the_file_and_not_obeyed(file, one_engine):
    target = Target.of(CARD["amd-rdna3"])
    default = next(runner.recipes(runner.request_of(None, cached_attention()), target))
    released_key = (
        "attention float32[2x4x1x16] float32[2x2x1024x16] float32[2x2x1024x16] - int32[2] "
        "causal=False,scale=None"
    )
    document = json.loads(VERSION_1)
    document["winners"][released_key] = {"attention-splits": "few"}
    document["kernels"] = {released_key: {"attention": tuning.kernels_digest("attention")}}
    file.write_text(json.dumps(document))
    results, key = TuningFile(one_engine.device, "direct"), tuning.shape_class(default)
    assert key.startswith(released_key)
    assert results.get(key, ["attention"]) is None
    results.put(key, {"attention-splits": "many"}, ["attention"])
    assert set(tuning.parse(file.read_bytes())) == {*document["winners"], key}


@pytest.fixture
def first_release(monkeypatch):
    """Takes today's kernels for those that a file without digests was tuned on."""
    monkeypatch.setitem(FIRST_KERNELS, "elementwise", tuning.kernels_digest("elementwise"))


def test_a_version_1_file_is_obeyed(file, first_release):
    file.write_bytes(VERSION_1)
    assert way_taken() == "second"


@pytest.fixture
def edit_kernels(tmp_path, monkeypatch):
    """Appends to a shader, in the copy of them that the digests are taken from."""
    copy = shutil.copytree(tuning.SHADERS, tmp_path / "shaders")
    monkeypatch.setattr(tuning, "SHADERS", copy)

    def edit(file, text):
        with (copy / file).open("a") as shader:
            shader.write(text)
        tuning.kernels_digest.cache_clear()

    yield edit
    tuning.kernels_digest.cache_clear()


@pytest.mark.parametrize("digests", ["stored", "absent"])
def test_a_winner_gives_way_when_its_kernels_change(
    file, timed, monkeypatch, first_release, edit_kernels, digests
):
    if digests == "stored":
        tune(monkeypatch)
    else:
        file.write_bytes(VERSION_1)
    edit_kernels("elementwise/elementwise.comp", "// only a comment\n")
    edit_kernels("pool/pool.comp", "const uint ANOTHER_FAMILY = 1;\n")
    assert way_taken() == "second"
    edit_kernels("elementwise/faster.comp", "void main() {}\n")
    assert way_taken() == "first"
    assert (tune(monkeypatch)[0], way_taken()) == ("second", "second")


def test_a_convolutions_key_is_the_one_that_version_1_files_have(one_engine):
    shapes = Input((1, 64, 32, 32)), Input((64, 64, 3, 3))
    request = runner.request_of(None, Case("conv2d", *shapes, padding=1))
    assert tuning.shape_class(next(runner.recipes(request, one_engine._runtime.target))) == (
        "conv2d float32[1x64x32x32] float32[64x64x4x4] - activation=None,dilation=(1, 1),groups=1,"
        "padding=(1, 1, 1, 1),stride=(1, 1),winograd=4"
    )


def test_a_lowering_that_no_longer_exists_gives_the_default(file):
    file.write_bytes(VERSION_1.replace(b"second", b"retired"))
    assert way_taken() == "first"


def test_a_damaged_file_is_ignored_with_a_warning_and_then_replaced(file, timed, monkeypatch):
    file.write_bytes(VERSION_1[:-20])
    way, warnings = tune(monkeypatch)
    assert (way, "is ignored: it is cut or damaged" in warnings) == ("second", True)
    assert json.loads(file.read_bytes())["winners"] == json.loads(VERSION_1)["winners"]


def test_a_newer_file_is_never_overwritten(file, one_engine):
    newer = VERSION_1.replace(b'"version": 1', b'"version": 2')
    file.write_bytes(newer)
    with pytest.warns(UserWarning, match="newer"):
        TuningFile(one_engine.device, "direct").put("key", {"way": "first"}, [])
    assert file.read_bytes() == newer


def test_writers_keep_each_others_results_up_to_a_bound(file, one_engine, monkeypatch):
    monkeypatch.setattr(tuning, "_MOST_ENTRIES", 3)
    writers = [TuningFile(one_engine.device, "direct") for _ in range(2)]
    for number, key in enumerate("abcd"):
        writers[number % 2].put(key, {"way": key}, [])
    assert sorted(tuning.parse(file.read_bytes())) == ["b", "c", "d"]


def test_results_that_cannot_be_stored_are_still_used(file, one_engine):
    file.mkdir()
    results = TuningFile(one_engine.device, "direct")
    with pytest.warns(UserWarning, match="not stored"):
        results.put("key", {"way": "second"}, [])
    assert results.get("key", []) == {"way": "second"}


def parses_or_refuses(data):
    try:
        winners = tuning.parse(data)
    except lp.FormatError:
        return True
    return all(isinstance(c, str) for choices, _ in winners.values() for c in choices.values())


@QUICK
@given(st.integers(0, len(VERSION_1)), st.integers(0, 9), st.binary(max_size=4))
def test_the_reader_survives_changed_bytes(place, removed, inserted):
    assert parses_or_refuses(VERSION_1[:place] + inserted + VERSION_1[place + removed :])


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
JSON = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@QUICK
@given(st.sampled_from(["format", "version", "winners", "kernels"]), JSON)
def test_the_reader_survives_changed_fields(field, value):
    assert parses_or_refuses(json.dumps({**json.loads(VERSION_1), field: value}).encode())


@pytest.mark.parametrize(
    "text", ["[" * 10**5, "9" * 10**5, " " * 2**25], ids=["deep", "long", "big"]
)
def test_the_reader_refuses_extremes(text):
    with pytest.raises(lp.FormatError):
        tuning.parse(text.encode())
