"""Metrics, from what real programs wrote to a job's log.

The samples are trimmed captures of tiny trainings with Keras 3.16, Transformers 5.27, Lightning 2.6, tqdm 4.70,
XGBoost 3.2, LightGBM 4.7 and scikit-learn 1.9.
"""

import time
from pathlib import Path

import msgspec
import pytest

from gflow.daemon.results.parsing import Progress, names_in, read_text
from gflow.daemon.results.reader import JSON_LINES, LOG, Stretch
from gflow.model.text.metrics import MAX_METRICS

SAMPLES = Path(__file__).with_name("samples")
KERAS = {"val_loss": "1:0.6662 2:0.6218 3:0.6052", "val_accuracy": "1:0.5 2:0.625 3:0.75", "acc": None}
TRAINER = {"loss": "0.5:0.6856 1:0.722 1.5:0.7014 2:0.6913", "accuracy": None}
CURVES = {
    "keras_bar": KERAS
    | {"loss": "0.333:1.139 0.667:0.9195 1:0.8463 1.33:0.8179 1.67:0.7303 2:0.702 2.33:0.6753 2.67:0.6484 3:0.6444"},
    "keras_lines": KERAS | {"loss": "1:0.8463 2:0.702 3:0.6444"},
    "keras_callbacks": {"val_loss": "1:0.6662 2:0.6218", "learning_rate": "1:0.05 2:0.05"},
    "trainer_bar": TRAINER | {"eval_loss": "1:0.695 2:0.6906", "train_loss": "2:0.7001"},
    "trainer_lines": TRAINER | {"eval_loss": "1:0.695 2:0.6906 2:0.6906 2:0.6906"},
    "lightning_tqdm": {
        "train_loss": "0.333:2.75 0.667:1.46 1:0.762 1.33:0.189 1.67:0.331 2:0.234 2.33:0.112 2.67:0.248 3:0.183",
        "val_loss": "1:0.321 2:0.187 3:0.168",
        "test_loss": "2:0.168",
        "loss": None,
    },
    "lightning_rich": {"train_loss": "2:0.183", "val_loss": "2:0.168", "loss": None},  # it draws only its last state
    "tqdm": {"loss": "0:1 1:0.00195 2:5.08e-05 3:3.81e-06", "acc": "0:0 1:0.25 2:0.5 3:0.75"},
    "tqdm_for_each_epoch": {"loss": "0:1 1:0.5 2:0.333 3:0.25 4:0.2 5:0.167"},
    "tqdm_over_epochs": {"loss": "0:1 1:0.5 2:0.333"},
    "tqdm_without_total": {"loss": "0:1 1:0.5 2:0.333"},
    "logging": {"train_loss": "1:0.6 2:0.3 3:0.2", "val_loss": "1:0.7 2:0.35 3:0.2333", "acc": "1:0.5 2:0.25 3:0.1667"},
    "xgboost": {"eval-logloss": "0:0.4505 5:0.1849 10:0.1322 11:0.1253", "logloss": None, "loss": None},
    "lightgbm": {
        "binary_logloss": "5:0.3993 10:0.2824 15:0.2123 15:0.2123",
        "valid_1_auc": "5:0.9941 10:0.9982 15:0.9982 15:0.9982",
        "training_auc": "5:0.9936 10:0.9967 15:0.9974 15:0.9974",
    },
    "scikit_learn": {"loss": "1:19.22 2:5.32 3:6.167"},
}
JSON = b"""{"step": 10, "loss": 0.5, "note": "warm", "done": false}
{"step": 20, "loss": NaN, "\xc2\xb5": "2.5"}\r

not json
[1, 2]
{"step": 30, "loss": 1e-3, "nested": {"acc": 1}}"""


def read(*pieces, names=(), source=LOG, progress=None):
    """As the daemon reads a file that grows by each piece, and is then complete."""
    progress, data = progress or Progress(1, [0, 0, 0]), b""
    for number, piece in enumerate(pieces, 1):
        data += piece
        stretch = Stretch(progress, source, list(names), len(data), is_final=number == len(pieces))
        stretch.take(data[progress.offsets[source] :], is_full=False)
    return progress


def drawn(progress, name):
    curve = progress.curves.get(name)
    return curve and " ".join(f"{step:.3g}:{value:.4g}" for step, value in curve.points())


def losses(text):
    return drawn(read(text.encode(), names=["loss"]), "loss")


@pytest.mark.parametrize("sample", CURVES)
def test_real_output_gives_its_curves(sample):
    progress = read((SAMPLES / f"{sample}.log").read_bytes(), names=CURVES[sample])
    assert {name: drawn(progress, name) for name in CURVES[sample]} == CURVES[sample]


@pytest.mark.parametrize("sample", CURVES)
def test_output_may_be_split_at_any_byte(sample):
    data, names = (SAMPLES / f"{sample}.log").read_bytes(), CURVES[sample]
    assert read(*(data[at : at + 1] for at in range(len(data))), names=names) == read(data, names=names)


def test_reading_goes_on_from_what_was_stored():
    data, names = (SAMPLES / "lightning_tqdm.log").read_bytes(), CURVES["lightning_tqdm"]
    for at in range(0, len(data), 97):
        progress = Progress(1, [0, 0, 0])
        Stretch(progress, LOG, list(names), at, is_final=False).take(data[:at], is_full=False)
        stored = msgspec.msgpack.decode(msgspec.msgpack.encode(progress), type=Progress)
        assert read(data, names=names, progress=stored) == read(data, names=names)


@pytest.mark.parametrize(
    ("text", "curve"),
    [
        ("loss=0.5\nLoss: 5e-1\nloss .25.\nloss = -3", "1:0.5 2:0.5 3:0.25 4:-3"),
        ('{"step": 7, "loss": 0.5}', "7:0.5"),
        ("loss=\x1b[31mnan\x1b[0m\nloss: inf", "1:nan 2:inf"),
        ("{'loss': np.float32(0.5)}\nloss: tensor([0.25])", "1:0.5 2:0.25"),
        ("val_loss=1 eval_loss=2 train_loss=3 train/loss=4 val loss: 5 loss_scale=6 best loss 0.7", None),
        ("loss=cross_entropy, the loss 3 times, loss information, loss=1.2.3", None),
        ("Computing loss:  50%|█████     | 1/2 [00:01<00:01,  1.00it/s]", None),
        ("Epoch [1/3], Step [10/30], Loss: 0.5000, aux loss: 9.000", "10:0.5"),
        ("Train Epoch: 2 [640/1280 (50%)]\tLoss: 0.5", "1.5:0.5"),
        ("epoch 1 loss=0.5\ntime per epoch: 12.5s\nepoch 2 loss=0.4", "1:0.5 2:0.4"),
        ("step 5 loss=0.5\nstep 10 loss=0.4\nstep 5 loss=0.3", "5:0.5 10:0.4 15:0.3"),
        ("Epoch 0: |  | 1/? [00:01, loss=0.5]\rEpoch 0: |  | 2/? [00:02, loss=0.4]", "1:0.5 2:0.4"),
    ],
)
def test_forms_of_a_value_and_its_step(text, curve):
    assert losses(text) == curve


@pytest.mark.parametrize("value", ["2.3", "nan"])
def test_a_value_that_is_stuck_in_a_bar_still_advances(value):
    bars = (f"\rEpoch {epoch}: |#| {done}/2 [00:01<00:01, loss={value}]" for epoch in range(4) for done in (1, 2, 2))
    assert losses("".join(bars)) == f"0.5:{value} 1:{value} 2:{value} 3:{value}"


def test_json_lines_give_every_number_and_count_what_is_no_object():
    progress = read(JSON, source=JSON_LINES)
    assert {name: drawn(progress, name) for name in progress.curves} == {
        "loss": "10:0.5 20:nan 30:0.001",
        "µ": "20:2.5",
    }
    assert progress.bad_lines == 2


def test_json_lines_may_be_split_at_any_byte():
    whole = msgspec.msgpack.encode(read(JSON, source=JSON_LINES))  # as bytes, since nan equals nothing
    for at in range(len(JSON)):
        assert msgspec.msgpack.encode(read(JSON[:at], JSON[at:], source=JSON_LINES)) == whole


def test_a_logged_metric_replaces_the_printed_one():
    progress = read(b'{"step": 5, "loss": 0.123}', source=JSON_LINES, progress=read(b"loss=0.1\n", names=["loss"]))
    read_text(progress, b"loss=0.2\n", ["loss"])
    assert drawn(progress, "loss") == "5:0.123"


def test_the_number_of_metrics_is_bounded():
    lines = b"".join(b'{"m%d": 1}\n' % number for number in range(2 * MAX_METRICS))
    assert len(read(lines, source=JSON_LINES).curves) == MAX_METRICS


def test_the_names_that_a_job_did_print_are_found():
    assert names_in((SAMPLES / "keras_lines.log").read_bytes()) == ["val_loss", "val_accuracy", "loss", "accuracy"]


@pytest.mark.parametrize("start", ["epoch", "loss=1 step", "loss", "loss=", "loss ", "loss=1 / |"])
@pytest.mark.parametrize("filling", [" ", "1", "| ", "loss ", "\x1b["])
def test_a_long_line_is_read_in_linear_time(start, filling):
    data, began = f"{start}{filling * (19_000 // len(filling))}x\n".encode(), time.process_time()
    read(data, names=["loss"])
    names_in(data)
    assert time.process_time() - began < 0.5  # a quadratic pattern takes seconds


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("Loss: 0.3\nTest set: Average loss: 0.04\nLoss: 0.2\nTest set: Average loss: 0.03", [0.3, 0.2]),
        ("val: loss=0.9\ntrain: loss=0.5\n[val] loss=0.8", [0.5]),
        ("Test set: Average loss: 0.04", [0.04]),
        ("aux loss: 3.0 loss: 0.5", [0.5]),
        ("loss=1,234.5\nloss=1,2", [1234.5, 1]),
    ],
)
def test_of_several_values_the_trainings_own_is_taken(text, values):
    assert [value for _, value in read(text.encode(), names=["loss"]).curves["loss"].points()] == values
