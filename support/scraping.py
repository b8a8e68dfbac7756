"""A worker's or a gateway's /metrics and /health."""

import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def fetch(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def samples(port):
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def scrape(port):
    return {(each.name, *each.labels.values()): each.value for each in samples(port)}


def total(port, name, **labels):
    """The sum of `tokenspool_<name>` over the series that have these labels."""
    series = (each for each in samples(port) if each.name == f"tokenspool_{name}")
    return sum(each.value for each in series if labels.items() <= each.labels.items())
