"""What the ledger tells a worker unasked: that a job is cancelled, or that one is on offer.
Celery's commands come the same way.

So a worker hears of a cancel at once, even for a job in a long prefill that publishes nothing.
"""

import logging
import time

from redis import Redis
from redis.exceptions import NoPermissionError

from tokenspool.schemas.ledger.failures import CALL_ERRORS
from tokenspool.schemas.ledger.keys import cancelled_channel, offers_channel
from tokenspool.worker.delivery.connection import RETRY_DELAY
from tokenspool.worker.delivery.control import Control
from tokenspool.worker.delivery.inbox import Inbox
from tokenspool.worker.handoff import PRIORITY_NAMES

logger = logging.getLogger(__name__)


def listen_for_notices(
    redis: Redis, model: str, worker: str, inbox: Inbox, control: Control
) -> None:
    """Runs for ever, in a thread. The next renewal finds the cancels that it misses, and a job
    whose offer it misses goes back to the queue."""
    cancels = cancelled_channel(model).encode()
    while True:
        try:
            with redis.pubsub(ignore_subscribe_messages=True) as channels:
                channels.subscribe(cancels, offers_channel(worker), control.commands)
                for message in channels.listen():
                    if message["channel"] == control.commands.encode():
                        control.receive(message["data"])
                        continue
                    text = message["data"].decode(errors="replace")
                    priority, _, id = text.partition(" ")
                    if message["channel"] == cancels:
                        inbox.cancelled.append(text)
                    elif priority in PRIORITY_NAMES:
                        inbox.offers.append((PRIORITY_NAMES.index(priority), id))
                    inbox.wake()
        except NoPermissionError:
            logger.warning(
                "this Redis user may not subscribe, so a cancel may take a second, "
                "AFFINITY has no effect, and `celery inspect` gets no answer"
            )
            return
        except CALL_ERRORS:
            time.sleep(RETRY_DELAY)
