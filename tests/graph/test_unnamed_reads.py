"""A guard sees what is read by a computed name or by a library, and ignores what is only logged."""

import argparse
import collections
import configparser
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib
import io
import json
import logging
import math
import operator
import queue
import string
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
import tqdm

import lapilli as lp
from lapilli.engine.call import diversion

SINK = io.StringIO()
NAME = "gain"  # the code below never spells this name out, except to change the value


@dataclasses.dataclass
class Config:
    gain: float = 1.0
    step: int = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Plain:
    def __init__(self):
        self.gain, self.layer0, self.layer1, self.step = 1.0, 1.0, 1.0, 0

    def __str__(self):
        return f"{self.gain}"

    def __eq__(self, other):
        return self.gain == other.gain

    __hash__ = object.__hash__

    @functools.cached_property
    def options(self):
        return {NAME: 1.0}

    @property
    def derived(self):
        return self.gain

    def product(self):
        return math.prod(getattr(self, f"layer{i}") for i in range(2))

    def times(self, factor):
        return factor * self.gain

    once = functools.partialmethod(times, 1)


class Registry:
    def __init__(self):
        self.inner = [Config()]

    def __getitem__(self, index):
        return self.inner[index]

    def __call__(self):
        return self.inner[0]


def copied_by_a_library(source):
    target = types.SimpleNamespace()
    functools.update_wrapper(target, source)  # a statement, whose result is dropped
    return vars(target)[NAME]


def fetch(holder, name):
    alias = holder
    return getattr(alias, name)


def imported_setting(_):
    from json import encoder

    return encoder.INFINITY


def setting(name, value=2.0):
    return lambda holder: setattr(holder, name, value)


def scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    made = torch.optim.lr_scheduler.ExponentialLR(optimizer, 2)
    optimizer.step()
    return made


def bert_config():
    return pytest.importorskip("transformers").PretrainedConfig(gain=1.0)


def parser():
    made = configparser.ConfigParser()
    made.read_string("[model]\nscale = 1")
    return made


def local():
    made = threading.local()
    made.gain = 1.0
    return made


def partial_of(function, *arguments):
    return lambda: functools.partial(function, Config(), *arguments)


def set_in_partial(partial):
    partial.args[0].gain = 2.0


def nested():
    return types.SimpleNamespace(inner=[Config()])


def set_nested(outer):
    outer.inner[0].gain = 2.0


def member_with_a_method():
    config = Config()

    class Kind(enum.Enum):
        ONLY = 1

        def scale(self):
            return config.gain

    return Kind.ONLY, config


class Scaler(Plain):
    def _set(self, target):
        target.append(self.gain)

    receiver = property(fset=_set)


def through_a_setter(scaler):
    scaler.receiver = received = []
    return received[0]


def table_with_a_factory():
    config = Config()
    return collections.defaultdict(lambda: config.gain), config


class Notes:
    """Its method has a logger's name, but what it is given matters."""

    def log(self, values):
        self.last = values

    def keep(self, values):
        self.last = values


def through_own_log(config):
    notes = Notes()
    notes.log(dataclasses.asdict(config))
    return notes.last[NAME]


def through_a_call_in_a_message(config):
    notes = Notes()
    print(notes.keep(dataclasses.asdict(config)), file=io.StringIO())
    return notes.last[NAME]


def through_a_buffer(config):
    buffer = io.StringIO()
    print(config.gain, file=buffer)
    return buffer.getvalue()


def through_a_logarithm(config):
    result = np.zeros((), "float32")
    np.log(config.gain, out=result)
    return result


def settings():
    pydantic = pytest.importorskip("pydantic")

    class Settings(pydantic.BaseModel, extra="allow"):
        scale: float = 1.0
        step: int = 0
        _hidden: float = 1.0

    return Settings(more=1.0)


GAIN, GETTER, FIRST, DERIVED = setting(NAME), operator.attrgetter(NAME), Config(), "derived"
namespace = functools.partial(argparse.Namespace, gain=1.0)
simple = functools.partial(types.SimpleNamespace, gain=1.0)
# Each case makes a value, reads a number from it, and changes that number.
SEEN = {
    "f-string": (Plain, lambda v: v.product(), setting("layer1")),
    "percent": (Plain, lambda v: getattr(v, "layer%d" % len(NAME[0])), setting("layer1")),  # noqa: UP031
    "sum of texts": (Plain, lambda v: getattr(v, "layer" + str(1)), setting("layer1")),
    "getattr": (Config, lambda v: getattr(v, NAME), GAIN),
    "helper": (Config, lambda v: fetch(v, NAME), GAIN),
    "branch": (Config, lambda v: getattr(v if NAME else FIRST, NAME), GAIN),
    "slot": (Slotted, lambda v: getattr(v, NAME), GAIN),
    "property": (Plain, lambda v: getattr(v, DERIVED), GAIN),
    "class": (lambda: type("Settings", (), {NAME: 1.0}), lambda v: getattr(v, NAME), GAIN),
    "new attribute": (Config, lambda v: getattr(v, "extra", 1.0), setting("extra")),
    "hasattr": (Config, lambda v: 1 + hasattr(v, "extra"), setting("extra")),
    "vars": (namespace, lambda v: vars(v)[NAME], GAIN),
    "__dict__": (simple, lambda v: sum(v.__dict__.values()), setting("extra")),
    "loop": (nested, lambda v: sum([vars(each)[NAME] for each in v.inner]), set_nested),
    "item": (Registry, lambda v: vars(v[0])[NAME], set_nested),
    "result": (Registry, lambda v: vars(v())[NAME], set_nested),
    "a library's item": (
        lambda: collections.UserDict(model=Config()),
        lambda v: vars(v["model"])[NAME],
        lambda v: GAIN(v["model"]),
    ),
    "a library's method": (
        Config,
        lambda v: string.Formatter().get_field(f"0.{NAME}", [v], {})[0],
        GAIN,
    ),
    "a library's procedure": (Config, copied_by_a_library, GAIN),
    "asdict": (Config, lambda v: dataclasses.asdict(v)[NAME], GAIN),
    "astuple": (Slotted, lambda v: dataclasses.astuple(v)[0], GAIN),
    "attrgetter": (Config, lambda v: operator.attrgetter(NAME)(v), GAIN),
    "kept attrgetter": (Config, lambda v: GETTER(v), GAIN),
    "map": (nested, lambda v: sum(map(GETTER, v.inner)), set_nested),
    "reduce": (Config, lambda v: functools.reduce(getattr, [NAME], v), GAIN),
    "deepcopy": (nested, lambda v: vars(copy.deepcopy(v).inner[0])[NAME], set_nested),
    "json": (nested, lambda v: json.dumps(v, default=vars).count("1") + 1, set_nested),
    "dataclass ==": (Config, lambda v: 1 + (v == FIRST), GAIN),
    "namespace ==": (simple, lambda v: 1 + (v == simple()), GAIN),
    "own ==": (Plain, lambda v: 1 + (v in [Plain()]), GAIN),
    "str": (Plain, lambda v: float(str(v)), GAIN),
    "repr": (namespace, lambda v: f"{v!r}".count("1") + 1, GAIN),
    "template": (Config, lambda v: float(("{0." + NAME + "}").format(v)), GAIN),
    "partial": (partial_of(fetch, NAME), lambda v: v(), set_in_partial),
    "partial of a library": (partial_of(dataclasses.astuple), lambda v: v()[0], set_in_partial),
    "partialmethod": (Plain, lambda v: v.once(), GAIN),
    "cached_property": (Plain, lambda v: v.options[NAME], lambda v: v.options.update(gain=2.0)),
    "ChainMap": (
        lambda: collections.ChainMap({}, collections.UserDict(gain=1.0)),
        lambda v: v.get(NAME),
        lambda v: v.maps[1].update(gain=2.0),
    ),
    "ConfigParser": (
        parser,
        lambda v: v.getfloat("model", "scale"),
        lambda v: v.set("model", "scale", "2"),
    ),
    "scheduler": (scheduler, lambda v: v.get_last_lr()[0], lambda v: v.step()),
    "poly1d": (lambda: np.poly1d([1.0, 0]), lambda v: v(1), lambda v: operator.setitem(v, 1, 2)),
    "polynomial": (
        lambda: np.polynomial.Polynomial([1.0]),
        lambda v: v(1),
        lambda v: v.coef.fill(2),
    ),
    "torch module": (
        lambda: torch.nn.LeakyReLU(1.0),
        lambda v: v(-torch.ones(())),
        setting("negative_slope"),
    ),
    "thread-local": (local, lambda v: v.gain, GAIN),
    "context": (lambda: contextvars.ContextVar(NAME), lambda v: v.get(1.0), lambda v: v.set(2.0)),
    "enum": (member_with_a_method, lambda v: v[0].scale(), lambda v: GAIN(v[1])),
    "setter": (Scaler, through_a_setter, GAIN),
    "factory": (table_with_a_factory, lambda v: v[0].copy()[0], lambda v: GAIN(v[1])),
    "object array": (lambda: np.array([Config()]), lambda v: v[0].gain, lambda v: GAIN(v[0])),
    "count": (Config, lambda v: 1 + [FIRST].count(v), GAIN),
    "map of str": (Plain, lambda v: float(*map(str, [v])), GAIN),
    "own log": (Config, through_own_log, GAIN),
    "buffer": (Config, through_a_buffer, GAIN),
    "logarithm": (Config, through_a_logarithm, GAIN),
    "call in a message": (Config, through_a_call_in_a_message, GAIN),
    "pydantic's extra": (settings, lambda v: v.more, setting("more")),
    "pydantic's private": (settings, lambda v: v._hidden, setting("_hidden")),
    "transformers": (bert_config, lambda v: v.to_dict()[NAME], GAIN),
    "transformers' getattr": (bert_config, lambda v: getattr(v, NAME), GAIN),
}


def counted(function):
    """Capture a function, and return it with a list that grows at each recording."""
    recordings = []

    def recorded(x):
        if diversion.handler is not None:
            recordings.append(1)
        return function(x)

    return lp.capture(recorded), recordings


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.thorough] * ("transformers" in c)) for c in SEEN]
)
def test_a_change_is_seen_though_no_code_of_the_user_names_it(one_engine, case):
    make, read, change = SEEN[case]
    held, x = make(), one_engine.ones(1)
    captured, recordings = counted(lambda x: x * float(read(held)))
    if case == "cached_property":  # the call that fills a cache is recorded for itself alone
        captured(x)
        recordings.clear()
    before = captured(x).item()
    assert (captured(x).item(), len(recordings)) == (before, 1)
    change(held)
    assert before != captured(x).item() == float(read(held))
    assert (captured(x).item(), len(recordings)) == (float(read(held)), 2)


@pytest.mark.parametrize("read", [lambda _: json.encoder.INFINITY, imported_setting])
def test_a_setting_in_a_librarys_module_is_seen(one_engine, monkeypatch, read):
    captured, x = lp.capture(lambda x: x * read(None)), one_engine.ones(1)
    for value in (1.0, 2.0):
        monkeypatch.setattr(json.encoder, "INFINITY", value)
        assert captured(x).item() == value


@pytest.mark.parametrize(
    "read", [lambda name: sys.modules[name].gain, lambda name: importlib.import_module(name).gain]
)
def test_a_module_that_is_looked_up_by_its_name_is_seen(one_engine, monkeypatch, read):
    monkeypatch.setitem(sys.modules, "plugin", types.ModuleType("plugin"))
    sys.modules["plugin"].__file__ = __file__
    captured, x = lp.capture(lambda x: x * read("plugin")), one_engine.ones(1)
    for value in (1.0, 2.0):
        sys.modules["plugin"].gain = value
        assert captured(x).item() == value


def test_the_subclasses_of_a_class_are_seen(one_engine):
    base, x = type("Base", (), {}), one_engine.ones(1)
    captured = lp.capture(lambda x: x * sum(each.gain for each in base.__subclasses__()))
    children = [type("First", (base,), {NAME: 1.0})]
    assert captured(x).item() == 1
    children[0].gain = 2.0
    assert captured(x).item() == 2
    children.append(type("Second", (base,), {NAME: 1.0}))
    assert captured(x).item() == 3


def test_the_search_runs_none_of_the_users_code(one_engine):
    def trap(*_):
        pytest.fail("the search ran this")

    stream = type("Stream", (list,), {"__iter__": trap, "__len__": trap})([2.0])
    table = type("Table", (dict,), {"items": trap, "__getattribute__": trap})(key=3.0)
    members = {"shape": property(trap), "to_numpy": trap, "__reduce_ex__": trap, NAME: 5.0}
    dataset, logger = type("Dataset", (), members)(), mock.MagicMock()  # a mock grows when read

    @lp.capture
    def scaled(x):
        logger.log(1)
        return x * (stream[0] * table["key"] * dataset.gain)

    assert scaled(one_engine.ones(1)).item() == 30


def test_a_field_of_pydantic_that_is_not_read_records_nothing(one_engine):
    held = settings()
    captured, recordings = counted(lambda x: x * held.scale)
    for held.step in range(3):
        captured(one_engine.ones(1))
    assert len(recordings) == 1


def test_a_scheduler_that_the_function_steps_moves_on(one_engine):
    schedule = scheduler()

    @lp.capture
    def step(x):
        schedule.step()
        return x * schedule.get_last_lr()[0]

    assert [step(one_engine.ones(())).item() for _ in range(3)] == [2, 4, 8]


STEPPER = types.SimpleNamespace(step=lambda: 1)


class Trainer(Plain):
    """An object whose counter, log, progress bar and queue change between any two calls."""

    def __init__(self):
        super().__init__()
        self.config, self.other = Config(), Config()
        self.logger = logging.Logger("trainer")
        self.logger.addHandler(logging.StreamHandler(io.StringIO()))
        self.bar = tqdm.tqdm(total=9, file=io.StringIO())
        self.lock, self.queue = threading.RLock(), queue.Queue()
        self.schedule = scheduler()
        self.tools = types.SimpleNamespace(logger=self.logger, bar=self.bar, queue=self.queue)

    def advance(self):
        self.step += 1
        self.config.step += 1
        self.bar.update()
        self.logger.info("step %d", self.step)
        self.queue.put(self.step)
        self.schedule.optimizer.step()

    def reports(self):
        with self.lock:
            self.logger.info(f"{self.config} {vars(self)}")
            self.bar.set_postfix(dataclasses.asdict(self.config))
            self.bar.update()
        self.logger.debug(f"{self.step}")
        print(self.config, self.config.step, file=SINK)
        if self.config.gain < 0:
            raise ValueError(f"{self.config!r} is wrong at {self.step}")
        return 1

    def passes_itself(self):
        return scaled_root(self, 4) * np.sqrt(self.config.gain)


def scaled_root(trainer, number):
    return trainer.gain * math.sqrt(number) * (number == trainer.layer0 * 4)


@pytest.mark.parametrize(
    "read",
    [
        Trainer.reports,
        Trainer.product,
        lambda trainer: trainer.gain * STEPPER.step(),
        Trainer.passes_itself,
        lambda trainer: dataclasses.asdict(trainer.other)[NAME] * trainer.config.gain,
        lambda trainer: getattr(trainer.other, NAME) * trainer.config.gain,
        lambda trainer: len(copy.copy(trainer.tools).__dict__),
        lambda trainer: trainer.schedule.get_last_lr()[0],
        lambda trainer: 1 + trainer.logger.isEnabledFor(logging.DEBUG),
    ],
)
def test_a_change_that_no_op_depends_on_records_nothing(one_engine, read):
    trainer, x = Trainer(), one_engine.ones(1)
    captured, recordings = counted(lambda x: x * float(read(trainer)))
    for _ in range(3):
        assert captured(x).item() == read(trainer)
        trainer.advance()
    assert len(recordings) == 1
