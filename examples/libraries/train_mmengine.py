"""mmengine learns to read digits."""

import argparse
from pathlib import Path

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import Runner
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Model(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, images: Tensor, labels: Tensor, mode: str) -> dict[str, Tensor] | Tensor:
        scores = self.layers(images)
        return {"loss": nn.functional.cross_entropy(scores, labels)} if mode == "loss" else scores


class Accuracy(BaseMetric):
    default_prefix = "accuracy"

    def process(self, batch: list[Tensor], scores: list[Tensor]) -> None:
        self.results += [int(score.argmax() == label) for score, label in zip(scores, batch[1], strict=True)]

    def compute_metrics(self, results: list[int]) -> dict[str, float]:
        return {"top1": 100 * sum(results) / len(results)}


torch.manual_seed(args.seed)
images, labels = load_digits(return_X_y=True)
train, val = random_split(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), [0.8, 0.2])
Runner(
    model=Model(),
    work_dir=str(args.out),
    randomness={"seed": args.seed},
    optim_wrapper={"optimizer": {"type": "Adam", "lr": args.lr}},
    train_dataloader=DataLoader(train, batch_size=32, shuffle=True),
    train_cfg={"by_epoch": True, "max_epochs": 6},
    val_dataloader=DataLoader(val, batch_size=32),
    val_cfg={},
    val_evaluator={"type": Accuracy},
).train()
