"""One bar for each read, with the time left or the residual, and advice on what is cheaper."""

import re

import pytest
import torch
import tqdm.auto
from matplotlib.figure import Figure
from torch import nn

from o2grad import O2Error, O2Model, check, plot
from o2grad.timing import pace, progress
from tests.helpers import zoo

MSE = nn.MSELoss()
READS = {
    "to_dense()": lambda h: h.to_dense(),
    "block()": lambda h: h.block("0"),
    "diagonal()": lambda h: h.diagonal(),
    "trace()": lambda h: h.trace(8),
    "traces()": lambda h: h.traces(),
    "gradient": lambda h: h.gradient,
    "h @ v": lambda h: h @ torch.ones(h.shape[0]),
    "eigvalsh()": lambda h: h.eigvalsh(),
    "eigh()": lambda h: h.gauss_newton().eigh(),
    "slogdet()": lambda h: h.slogdet(1),
    "density()": lambda h: h.density(3, 2),
    "output_block()": lambda h: h.output_block("0"),
    "top()": lambda h: h.top(2),
    "solve()": lambda h: h.solve(torch.ones(h.shape[0]), 9, method="iterative"),
}


class Clock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(progress, "time", clock := Clock())
    return clock


@pytest.fixture
def bars(monkeypatch):
    """For each bar so far, the texts that it has shown."""
    found = []

    class Recording(tqdm.auto.tqdm):
        def __init__(self, **options):
            found.append(texts := [])
            self.texts = texts
            super().__init__(**options)

        def display(self, msg=None, pos=None):
            if msg is None:
                self.texts.append(str(self))

    monkeypatch.setattr(tqdm.auto, "tqdm", Recording)
    return found


def over_three_batches(**options):
    model = O2Model(zoo.mlp(), MSE, **options)
    return model, model.hessian_over([(torch.randn(3, 3), torch.randn(3, 2)) for _ in range(3)])


@pytest.mark.parametrize("options", [{}, {"memopt": True}], ids=["kept", "recomputed"])
@pytest.mark.parametrize("name", READS)
def test_each_read_has_one_bar_that_can_be_silenced(name, options, bars, tune, monkeypatch, capsys):
    model, hessian = over_three_batches(**options)
    READS[name](hessian)
    assert not bars
    monkeypatch.setattr(progress, "_REDRAW", 0)
    tune(progress_delay=0)
    READS[name](2 * hessian)
    (texts,) = bars
    assert all(text.startswith(name) for text in texts) and "100%" in texts[-1]
    assert any("batch 3/3" in text for text in texts)
    if name in ("top()", "solve()"):
        residuals = [float(found) for found in re.findall(r"residual ([\d.e+-]+)", "".join(texts))]
        assert residuals[-1] < 1e-6 * residuals[0]
    else:
        assert any(re.search(r"\d<\d\d:\d\d", text) for text in texts[:-2])
    tune(advice_seconds=-1)
    model.disable_progressbar()
    capsys.readouterr()
    READS[name](3 * hessian)
    assert len(bars) == 1 and capsys.readouterr() == ("", "")


def test_a_read_with_its_own_passes_has_one_bar_if_asked(bars):
    model = O2Model(zoo.mlp(), MSE)
    model.enable_progressbar()
    model.get_hessian_from_input(torch.randn(70, 3), torch.randn(70, 2), per_batch=True)
    assert len(bars) == 1 and bars[0][-1].startswith("get_hessian_from_input(): 100%")


def test_a_hessian_that_outlives_its_model_stays_silent(bars, tune):
    tune(progress_delay=0)
    model = O2Model(net := zoo.mlp())
    model.disable_progressbar()
    hessian = model.hessian(net(torch.randn(3)).square().sum())
    del model
    hessian.to_dense()
    assert not bars


def test_the_time_left_follows_nested_shares(clock, bars):
    with progress.reading("read", None):
        with progress.aside():
            clock.now += 1
        for count in progress.track([3, 1], costs=[3, 1]):
            for _ in progress.track(range(count)):
                clock.now += 10
    clocks = re.findall(r"\[(.*?)\]", "".join(bars[0]))
    assert [*dict.fromkeys(clocks)] == ["00:11<00:30", "00:21<00:20", "00:31<00:10", "00:41<00:00"]


def test_a_stage_that_cannot_report_is_announced(clock, bars, monkeypatch):
    monkeypatch.setattr(pace, "seconds", lambda cost, *_: cost)
    with progress.reading("read", None):
        with progress.before(40, torch.float32, torch.device("cpu")):
            assert "[00:00<00:40]" in bars[0][-1]
            for _ in progress.track(range(2)):
                clock.now += 5
            assert "[00:05<00:45]" in "".join(bars[0])
        assert len(bars) == 1


@pytest.mark.parametrize(
    ("name", "advice"), [("to_dense()", "h.top"), ("traces()", "probes="), ("eigh()", "density")]
)
def test_a_read_of_minutes_says_before_its_work_what_is_cheaper(name, advice, monkeypatch, capsys):
    def stop(*_, **__):
        raise KeyboardInterrupt

    _, hessian = over_three_batches()
    monkeypatch.setattr(pace, "seconds", lambda *_: 100)
    monkeypatch.setattr("o2grad.curvature.entries.EntryPlan.add", stop)
    monkeypatch.setattr("o2grad.curvature.exact.factorise", stop)
    with pytest.raises(KeyboardInterrupt):
        READS[name](hessian)
    (line,) = re.findall("o2grad: .*", capsys.readouterr().err)
    assert f"{name} will take about" in line and advice in line
    if name != "eigh()":
        assert "5 minutes" in line  # For three batches.


def test_an_estimate_is_not_advised_to_be_one(tune, capsys):
    tune(progress_delay=0, advice_seconds=-1)
    over_three_batches()[1].traces(4)
    assert "cheaper" not in capsys.readouterr().err


def test_calls_of_many_reads_and_those_of_a_spectrum_have_one_bar(bars):
    model, hessian = over_three_batches()
    model.enable_progressbar()
    plot.spectrum(hessian, Figure().subplots(), by_layer=True)
    check(model, torch.randn(3, 3), torch.randn(3, 2))
    hessian.eigh().diagonal(torch.exp)
    names = [texts[0].partition(":")[0] for texts in bars]
    assert names == ["plot.spectrum()", "check()", "eigh()", "diagonal()"]


def test_a_failed_read_closes_its_bar(bars):
    model, hessian = over_three_batches()
    model.enable_progressbar()
    with pytest.raises(O2Error, match="converge"):
        hessian.top(2, max_steps=1)
    hessian.trace()
    assert "100%" not in bars[0][-1] and bars[1][-1].startswith("trace()")


def test_durations():
    texts = [progress.duration(seconds) for seconds in (0.0123, 100, 1234, 10**4, 10**9)]
    assert texts == ["0.012 seconds", "100 seconds", "21 minutes", "2.8 hours", "12,000 days"]
