#!/bin/bash
# GFLOW --gpus=1 --time=10m
# GFLOW --name-template=train_lr{lr}
set -euo pipefail

python3 "$(dirname "$0")/../train.py" --lr "$GFLOW_PARAM_LR" --epochs 40 \
    --data out/scratch/train.json --save "out/models/lr-$GFLOW_PARAM_LR.json"
