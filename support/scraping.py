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


def scrape(port):
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *each.labels.values()): each.value for each in samples}
