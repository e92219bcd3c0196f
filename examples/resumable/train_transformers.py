"""Resumable training with the Hugging Face Trainer: gbatch -g 1 --resumable python train_transformers.py"""

import shutil
import sys

import torch
from common import CHECKPOINTS, STOPPED, shield_workers, sync
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

import gflow

STEPS, SAVE_EVERY = 500, 100


class Saving(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if gflow.stop_requested():
            control.should_save = control.should_training_stop = True
        print(f"step {state.global_step}", flush=True)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """The Trainer writes a checkpoint in place, file by file, so only one with this mark is known to be whole."""
        directory = CHECKPOINTS / f"checkpoint-{state.global_step}"
        sync(*directory.iterdir())
        (directory / "whole").touch()
        sync(directory, CHECKPOINTS)


def last_whole_checkpoint() -> str | None:
    CHECKPOINTS.mkdir(parents=True, exist_ok=True)
    for directory in CHECKPOINTS.glob("checkpoint-*"):
        if not (directory / "whole").exists():
            shutil.rmtree(directory)
    return get_last_checkpoint(CHECKPOINTS)


def main() -> int:
    shield_workers()
    torch.manual_seed(0)
    data = [{"input_ids": text, "labels": text} for text in torch.randint(32, (1024, 8)).sort().values]
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        output_dir=str(CHECKPOINTS),
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        save_total_limit=2,  # the older one stays until the newer is marked
        dataloader_num_workers=2,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Saving()])
    checkpoint = last_whole_checkpoint()
    if checkpoint and checkpoint.endswith(f"-{STEPS}"):  # stopped after its last step; the Trainer would take one more
        return 0
    gflow.stop_requested()  # from here on, TERM does not end this process
    trainer.train(resume_from_checkpoint=checkpoint)
    return STOPPED if trainer.state.global_step < STEPS else 0


if __name__ == "__main__":
    sys.exit(main())
