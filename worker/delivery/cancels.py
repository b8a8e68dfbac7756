"""Hearing of a cancelled job at once, even one that is in a long prefill and publishes nothing."""

import logging
import time

from redis import Redis
from redis.exceptions import NoPermissionError

from tokenspool.schemas.keys import cancelled_channel
from tokenspool.worker.delivery.connection import CALL_ERRORS, RETRY_DELAY
from tokenspool.worker.delivery.inbox import Inbox

logger = logging.getLogger(__name__)


def listen_for_cancels(redis: Redis, model: str, inbox: Inbox) -> None:
    """Runs for ever, in a thread. What it misses, the next renewal finds."""
    while True:
        try:
            with redis.pubsub(ignore_subscribe_messages=True) as channel:
                channel.subscribe(cancelled_channel(model))
                for message in channel.listen():
                    inbox.cancelled.append(message["data"].decode(errors="replace"))
                    inbox.ring()
        except NoPermissionError:
            logger.warning("this Redis user may not subscribe, so a cancel may take a second")
            return
        except CALL_ERRORS:
            time.sleep(RETRY_DELAY)
