"""The limits on what is fitted and loaded. `docs/limits.md` lists them."""

MAX_ROWS = 2**31 - 1
"""Rows are numbered in 32 bits. No depth, or count of leaves or bins, could need to be larger."""
MAX_COLUMNS = 2**24
MAX_LEVELS = 50_000_000
MAX_TOKENS = 2**15
"""In the vocabulary of one column. The commonest are kept."""
MAX_CLASSES = 10_000
MAX_TARGETS = 1_000
MAX_SCORES = 2**31 - 1
"""Rows times outputs, on one machine."""
LARGEST_SIZE = 1e140
"""Beyond this and its inverse, sums of squares could overflow or vanish."""
MAX_FOLDS, MAX_ROWS_IN_FOLDS, FOLDS_FOR_ANY_ROWS = 10_000, 100_000_000, 100
MAX_GROUPS = 50_000
MAX_THREADS = 4_096
MAX_ROUNDS = 2**63 - 1
"""For a fit that something else will end, so that `sys.maxsize` may stand for no limit."""
MAX_TREES = 10_000_000
MAX_NODES = 100_000_000
MAX_FILE_BYTES = 10_000_000_000


def require_within(count: int, limit: int, subject: str, advice: str = "") -> None:
    """Refuse a count past its limit. `subject` says what it counts, with `{}` in its place."""
    if count > limit:
        cause = f"{count:,}".join(subject.rsplit("{}", 1))  # A user's name may hold braces too.
        raise ValueError(f"{cause}; the limit is {limit:,}. {advice}".rstrip())
