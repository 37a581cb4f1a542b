"""What shardloss logs."""

import logging
from contextlib import contextmanager


@contextmanager
def logged():
    """Yields a list of each record's level and message."""
    logger, handler, records = logging.getLogger("shardloss"), logging.Handler(), []
    handler.emit = lambda record: records.append((record.levelno, record.getMessage()))
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
