"""Keras learns to read digits, with its callbacks for CSV and TensorBoard."""

import argparse
import json
from pathlib import Path

import keras
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

args.out.mkdir(parents=True, exist_ok=True)
keras.utils.set_random_seed(args.seed)
images, labels = load_digits(return_X_y=True)
model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")])
model.compile(keras.optimizers.Adam(args.lr), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [keras.callbacks.CSVLogger(args.out / "training.csv"), keras.callbacks.TensorBoard(args.out / "logs")]
history = model.fit(images / 16, labels, epochs=6, validation_split=0.2, callbacks=callbacks)
(args.out / "history.json").write_text(json.dumps(history.history))
