"""A Hydra app learns to read digits: python train_hydra.py lr=0.01 seed=0 hydra.run.dir=DIR"""

import json
import logging
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

log = logging.getLogger(__name__)
ConfigStore.instance().store("config", {"lr": 0.01, "seed": 0})


@hydra.main(config_name="config", version_base=None)
def main(config: DictConfig) -> None:
    images, labels = load_digits(return_X_y=True)
    x, val_x, y, val_y = train_test_split(images / 16, labels, random_state=config.seed)
    model = MLPClassifier(learning_rate_init=config.lr, random_state=config.seed)
    losses = []
    for epoch in range(6):
        model.partial_fit(x, y, classes=range(10))
        losses.append(log_loss(val_y, model.predict_proba(val_x)))
        log.info("epoch %d train_loss=%.4f val_loss=%.4f", epoch, model.loss_, losses[-1])
    Path(HydraConfig.get().runtime.output_dir, "history.json").write_text(json.dumps({"val_loss": losses}))


if __name__ == "__main__":
    main()
