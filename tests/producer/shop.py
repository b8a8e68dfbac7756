"""A user's own Celery app. `celery -A tests.producer.shop worker` runs it, with SHOP_REDIS set."""

import os

from celery import Celery

import tokenspool


def build(url):
    app = Celery("shop", broker=f"{url}/1", backend=f"{url}/2", set_as_current=False)
    tokenspool.celery_task(app, url, model="fast", name="generate", poll=3)

    @app.task(name="job_for", shared=False)
    def job_for(seed):
        return {"prompt": "a", "seed": seed, "max_tokens": 3}

    @app.task(name="texts", shared=False)
    def texts(results):
        return [result["text"] for result in results]

    return app


if "SHOP_REDIS" in os.environ:
    app = build(os.environ["SHOP_REDIS"])
