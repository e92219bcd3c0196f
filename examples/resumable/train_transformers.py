"""The Hugging Face Trainer, alone or under torchrun: gbatch -g 1 --resumable python train_transformers.py"""

import os
import shutil
import sys

import torch
from common import CHECKPOINTS, STOPPED, listen_for_stop, must_stop, sync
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

STEPS, SAVE_EVERY = int(os.environ.get("STEPS", "500")), 100


class Saving(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if must_stop(args.device):
            control.should_save = control.should_training_stop = True
        if state.is_world_process_zero:
            print(f"step {state.global_step}", flush=True)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """The Trainer writes a checkpoint in place, file by file, so only one with this mark is known to be whole."""
        args.distributed_state.wait_for_everyone()
        if state.is_world_process_zero:
            directory = CHECKPOINTS / f"checkpoint-{state.global_step}"
            sync(*directory.iterdir())
            (directory / "whole").touch()
            sync(directory, CHECKPOINTS)
        args.distributed_state.wait_for_everyone()


def last_whole_checkpoint(args: TrainingArguments) -> str | None:
    with args.main_process_first(local=False):
        CHECKPOINTS.mkdir(parents=True, exist_ok=True)
        for directory in CHECKPOINTS.glob("checkpoint-*"):
            if not (directory / "whole").exists():
                shutil.rmtree(directory)
    return get_last_checkpoint(CHECKPOINTS)


def main() -> int:
    torch.manual_seed(0)
    data = [{"input_ids": text, "labels": text} for text in torch.randint(32, (1024, 8)).sort().values]
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        output_dir=str(CHECKPOINTS),
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        save_total_limit=2,  # the older one stays until the newer is marked
        dataloader_num_workers=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Saving()])
    checkpoint = last_whole_checkpoint(arguments)
    if checkpoint and checkpoint.endswith(f"-{STEPS}"):  # stopped after its last step; the Trainer would take one more
        return 0
    listen_for_stop()
    trainer.train(resume_from_checkpoint=checkpoint)
    return STOPPED if trainer.state.global_step < STEPS else 0


if __name__ == "__main__":
    sys.exit(main())
