import pytest

from gflow.model.text.metrics import parse_metric, parse_stop_condition
from gflow.results.names import likeness, usual_direction

HIGH = (
    "accuracy val_f1 Acc@1 mAP50 mAP50-95 metrics/mAP50(B) ep_rew_mean rollout/ep_rew_mean accuracy/top1 eval_top1"
    " eval_exact_match valAccuracy f1_macro rougeL rouge1 ndcg@10 validation_1-auc eval/mean_reward val_acc_epoch"
)
LOW = "loss eval_wer ppl Loss/train val/box_loss dice_loss top1_error validation_1-mlogloss multi_logloss nll rmse"
UNKNOWN = (
    "score metric loss_scale reward_std neg_mean_squared_error neg_log_loss loss_dice l2_norm ep_len_mean acc_drop lr"
    " grad_norm error_recall"
)


@pytest.mark.parametrize(("names", "direction"), [(HIGH, "max"), (LOW, "min"), (UNKNOWN, None)])
def test_the_fields_usual_names_have_a_direction_and_no_others(names, direction):
    assert [name for name in names.split() if usual_direction(name) != direction] == []


@pytest.mark.parametrize("name", ["valid_1's l2", "Total reward (mean)", "AP@[IoU=0.50:0.95]", "5-shot", "a:b", "%ok"])
def test_any_name_is_accepted(name):
    assert (parse_metric(name), parse_metric(f"{name}:max")) == ((name, None), (name, "max"))
    assert parse_stop_condition(f"{name} >= 3") == (name, ">=", 3)


@pytest.mark.parametrize(
    ("wanted", "same", "others"),
    [
        ("val_loss", ["val/loss", "Loss/validation", "val/epoch_loss"], ["loss", "train/loss", "val/box_loss"]),
        ("loss", ["train/loss", "train/epoch_loss"], ["val/loss", "train/train_loss", "train/value_loss"]),
        ("mAP50", ["metrics/mAP50(B)"], ["metrics/mAP50-95(B)"]),
    ],
)
def test_a_name_is_found_under_a_librarys_spelling(wanted, same, others):
    assert [name for name in (*same, *others) if likeness(wanted, name)] == same
