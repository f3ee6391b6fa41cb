"""Numbers as people type them: `1e-4`, `1_000_000`, `10M`, `15min`."""

import re
from decimal import Decimal

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?[\d_]*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([a-zA-Z]*)")
_MULTIPLES = {"": 1, "k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6, "B": 10**9, "G": 10**9}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def number(value: object) -> object:
    return _parse(value, _MULTIPLES, "a number such as 0.5, 1e-4, 1_000_000 or 10M")


def seconds(value: object) -> object:
    return _parse(value, _SECONDS, "seconds, or a time such as 15min or 2h")


def _parse(value: object, units: dict[str, int], expected: str) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected {expected}")
    if not isinstance(value, str):
        return value
    match = _QUANTITY.fullmatch(value.strip())
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}")
    amount = Decimal(match[1]) * units[match[2]]
    return int(amount) if amount == amount.to_integral_value() else float(amount)
