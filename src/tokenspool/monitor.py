"""For Celery's own tools: `celery -A tokenspool.monitor inspect ping`, or `... flower`."""

import os

from tokenspool.producer.client.async_client import DEFAULT_URL
from tokenspool.schemas.settings import variable
from tokenspool.worker.delivery.monitoring_app import monitoring_app

app = monitoring_app(os.environ.get(variable("redis")) or DEFAULT_URL)
