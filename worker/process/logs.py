"""Logging, the same in a worker and in its engine process."""

import logging


def start_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    # Only ours: below WARNING, Celery has two lines for every job.
    logging.getLogger("tokenspool").setLevel(level.upper())
