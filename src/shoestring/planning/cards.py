"""The usual GPUs, as their makers state them, and the share of their peak that we reach."""

import re
from typing import NamedTuple

from shoestring.errors import InputError

_MOST_CARDS = 2**16
_BUSY_WIDTH = 768  # of a model that keeps a card busy


class Card(NamedTuple):
    """A GPU's memory and speeds."""

    name: str  # torch's name for the device has each of these words
    gigabytes: float
    teraflops: float  # of 16-bit products summed in float32, without sparsity
    fp32_teraflops: float
    link: float  # GB/s to another card of the machine, each way: NVLink or PCIe
    precision: str = "bf16"  # the 16-bit type that it trains in

    def peak(self, precision: str | None = None) -> float:
        """Return the peak FLOPs per second. A card without bf16 emulates it in float32."""
        if precision in (None, "fp16", self.precision):
            return 1e12 * self.teraflops
        return 1e12 * self.fp32_teraflops

    def estimate_busy_speed(self, precision: str) -> float:
        """Return the FLOPs per second of a compiled model that is wide enough to keep it busy."""
        return self.peak(precision) * share_of_peak(_BUSY_WIDTH)


CARDS = {
    "t4": Card("T4", 16, 65, 8.1, 16, "fp16"),
    "v100": Card("V100", 16, 125, 15.7, 150, "fp16"),
    "v100-32gb": Card("V100 32GB", 32, 125, 15.7, 150, "fp16"),
    "l4": Card("L4", 24, 121, 30.3, 32),
    "a10": Card("A10", 24, 125, 31.2, 32),
    "a10g": Card("A10G", 24, 70, 35, 32),
    "rtx3090": Card("RTX 3090", 24, 71, 35.6, 32),
    "rtx4090": Card("RTX 4090", 24, 165.2, 82.6, 32),
    "rtx5090": Card("RTX 5090", 32, 209.5, 104.8, 64),
    "a40": Card("A40", 48, 149.7, 37.4, 32),
    "a6000": Card("RTX A6000", 48, 154.8, 38.7, 32),
    "l40s": Card("L40S", 48, 362, 91.6, 32),
    "a100": Card("A100", 40, 312, 19.5, 300),
    "a100-80gb": Card("A100 80GB", 80, 312, 19.5, 300),
    "h100": Card("H100", 80, 989, 67, 450),
    "h100-pcie": Card("H100 PCIe", 80, 756, 51, 64),
    "h100-nvl": Card("H100 NVL", 94, 835, 60, 64),
    "h200": Card("H200", 141, 989, 67, 450),
    "h200-nvl": Card("H200 NVL", 141, 835, 60, 64),
}
_ALIASES = {
    "v100-16gb": "v100",
    "a100-40gb": "a100",
    "h100-80gb": "h100",
    "h100-sxm": "h100",
    "3090": "rtx3090",
    "4090": "rtx4090",
    "5090": "rtx5090",
    "rtxa6000": "a6000",
}


def share_of_peak(width: int) -> float:
    """Return the share of a card's peak that a compiled model reaches: 45% at width 768.

    A narrow one waits for memory and for launches.
    """
    return 0.55 / (1 + (360 / width) ** 2)


def card_of(device_name: str) -> Card | None:
    """Return the card that torch names so, as in NVIDIA A100-SXM4-80GB, or None if unknown."""
    words = _split_words(device_name)
    if words & {"laptop", "mig"}:  # only part of the card of that name
        return None
    matching = [card for card in CARDS.values() if _split_words(card.name) <= words]
    return max(matching, key=lambda card: len(card.name), default=None)


def parse_hardware(text: str) -> tuple[int, Card]:
    """Return the count and the card of a --hardware such as `8xh100` or `rtx4090`."""
    count = "1"
    name = text.strip().lower()
    if several := re.fullmatch(r"(\d{1,9}) *[x×*] *(.+)", name):
        count, name = several.groups()
    known = {_strip_separators(key): CARDS[_ALIASES.get(key, key)] for key in (*CARDS, *_ALIASES)}
    card = known.get(_strip_separators(name))
    if card is None:
        raise InputError(
            f"--hardware {text}: that card is unknown. Choose from: {', '.join(CARDS)}. "
            "For several, write it like 8xh100."
        )
    if not 1 <= int(count) <= _MOST_CARDS:
        raise InputError(f"--hardware {text}: the count must be from 1 to {_MOST_CARDS:,}.")
    return int(count), card


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def _strip_separators(name: str) -> str:
    return re.sub(r"[\s_-]", "", name)
