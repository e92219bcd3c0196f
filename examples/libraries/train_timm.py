"""A timm model learns to read digits. The package has no train.py, so this prints lines of the same shape."""

import argparse
import logging
import time
from pathlib import Path

import timm
import torch
from sklearn.datasets import load_digits
from timm import optim, utils
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

utils.setup_default_logging()
log = logging.getLogger("train")
utils.random_seed(args.seed)
digits = load_digits()
data = TensorDataset(torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target))
train_set, val_set = random_split(data, [0.8, 0.2])
model = timm.create_model("test_resnet", in_chans=1, num_classes=10)
optimizer = optim.create_optimizer_v2(model, "sgd", lr=args.lr)


def train(epoch: int) -> dict[str, float]:
    model.train()
    batches = DataLoader(train_set, batch_size=64, shuffle=True)
    loss, took, loading = (utils.AverageMeter() for _ in range(3))
    start = time.time()
    for index, (images, labels) in enumerate(batches):
        loading.update(time.time() - start)
        error = cross_entropy(model(images), labels)
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        loss.update(error.item(), len(labels))
        took.update(time.time() - start)
        start = time.time()
        if index % 10 == 0:
            log.info(
                f"Train: {epoch} [{index:4}/{len(batches)} ({(index + 1) / len(batches):4.0%})]  "
                f"Loss: {loss.val:#.3g} ({loss.avg:#.3g})  "
                f"Time: {took.val:.3f}s, {len(labels) / took.val:7.2f}/s  "
                f"({took.avg:.3f}s, {len(labels) / took.avg:7.2f}/s)  "
                f"LR: {args.lr:.3e}  Data: {loading.val:.3f} ({loading.avg:.3f})"
            )
    return {"loss": loss.avg}


@torch.no_grad()
def validate() -> dict[str, float]:
    model.eval()
    batches = DataLoader(val_set, batch_size=64)
    took, loss, top1, top5 = (utils.AverageMeter() for _ in range(4))
    for index, (images, labels) in enumerate(batches):
        start = time.time()
        scores = model(images)
        values = cross_entropy(scores, labels), *utils.accuracy(scores, labels, topk=(1, 5))
        for meter, value in zip((loss, top1, top5), values, strict=True):
            meter.update(value.item(), len(labels))
        took.update(time.time() - start)
        if index in (0, len(batches) - 1):
            log.info(
                f"Test: [{index:4}/{len(batches) - 1}]  Time: {took.val:.3f} ({took.avg:.3f})  "
                f"Loss: {loss.val:7.3f} ({loss.avg:6.3f})  "
                f"Acc@1: {top1.val:7.3f} ({top1.avg:7.3f})  Acc@5: {top5.val:7.3f} ({top5.avg:7.3f})"
            )
    return {"loss": loss.avg, "top1": top1.avg, "top5": top5.avg}


args.out.mkdir(parents=True, exist_ok=True)
saver = utils.CheckpointSaver(model, optimizer, checkpoint_dir=str(args.out), recovery_dir=str(args.out))
for epoch in range(6):
    trained, validated = train(epoch), validate()
    utils.update_summary(epoch, trained, validated, args.out / "summary.csv", lr=args.lr, write_header=epoch == 0)
    best, best_epoch = saver.save_checkpoint(epoch, metric=validated["top1"])
log.info(f"*** Best metric: {best} (epoch {best_epoch})")
