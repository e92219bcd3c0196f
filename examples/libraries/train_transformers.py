"""Hugging Face's Trainer teaches a tiny GPT-2 to count."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--report-to", default="none")
args = parser.parse_args()

set_seed(args.seed)
rows = (torch.randint(32, (640, 1)) + torch.randint(1, 4, (640, 1)) * torch.arange(12)) % 32
data = [{"input_ids": row, "labels": row} for row in rows]
config = GPT2Config(vocab_size=32, n_positions=12, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
settings = TrainingArguments(
    output_dir=str(args.out),
    learning_rate=args.lr,
    seed=args.seed,
    num_train_epochs=5,
    per_device_train_batch_size=16,
    eval_strategy="epoch",
    logging_steps=10,
    report_to=args.report_to,
)
trainer = Trainer(GPT2LMHeadModel(config), settings, train_dataset=data[:512], eval_dataset=data[512:])
trainer.train()
trainer.save_state()
