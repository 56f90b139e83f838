"""The keys that the optimizer adds to a parameter's state, beside those that its rule declares."""

#: The number that makes a parameter's stochastic rounding differ from every other parameter's.
SEED = "rounding_seed"
#: The extra precision of a 16-bit weight: the low bits of a bfloat16's master, or a float16's whole float32 master.
MASTER_REMAINDER, MASTER_COPY = "master_remainder", "master_copy"
MASTER_KEYS = frozenset({MASTER_REMAINDER, MASTER_COPY})
#: The running average of the weight, under ``ema_decay``.
AVERAGE = "weight_ema"
#: A state tensor in 8 bits is stored under two keys: its name followed by each of these suffixes.
CODES, SCALES = ":codes", ":scales"


def is_reserved(name: str) -> bool:
    """Return whether a rule's state with this name would collide with one of these keys, or with ``step``."""
    return name in ("step", SEED, *MASTER_KEYS) or str(name).endswith((CODES, SCALES))
