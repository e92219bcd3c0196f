"""Stable-Baselines3 learns to balance a pole."""

import argparse
from pathlib import Path

from stable_baselines3 import PPO

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.001)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

model = PPO("MlpPolicy", "CartPole-v1", args.lr, n_steps=512, seed=args.seed, verbose=1, tensorboard_log=str(args.out))
model.learn(total_timesteps=8192)
