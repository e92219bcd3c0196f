"""One question to NVML, and its answer."""

from msgspec import Struct

from gflow.model.gpus import Gpu, Health


class Question(Struct, frozen=True, omit_defaults=True):
    cards: frozenset[int] | None = None
    """None for all."""
    released: frozenset[int] = frozenset()
    """These must not be read or kept open, so that they can be reset."""
    needs_process_list: bool = True


class Card(Struct, frozen=True, omit_defaults=True):
    gpu: Gpu
    instances: tuple[Gpu, ...] = ()
    """They have their card's index until the watcher numbers them."""

    @staticmethod
    def unread(index: int, fault: str, health: Health | None = None) -> "Card":
        return Card(Gpu(index, f"unknown-gpu-{index}", fault=fault, health=health or Health()))


class Reading(Struct, frozen=True, omit_defaults=True):
    cards: tuple[Card, ...] = ()
    count: int = 0
    """Of all cards, read or not."""
    xids: tuple[tuple[int, int], ...] = ()
    """The errors since the last reading, each after its card's index."""
    is_interim: bool = False
    """It has only Xids, and the answer is still to come."""
    driver_version: str | None = None
    unified: bool = False
    absent: bool = False
    """There is no library."""
    no_driver: bool = False
    driver_mismatch: bool = False
    fault: str | None = None
    is_lost: bool = False
    """The fault is the answer of a lost card, though it does not say of which."""
    unanswered: bool = False
    """The fault is that no answer came, which leaves open whether there is a library."""
