"""Metrics, as Prometheus would read them."""

from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


def get(host, port, path, seconds=30):
    """Returns the status and the body. The status is None if nothing listens there."""
    try:
        with closing(HTTPConnection(host, port, timeout=seconds)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
    except OSError:
        return None, ""


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, **labels):
        named = (sample for sample in self.samples if sample.name == f"kvrelay_{name}")
        return [sample.value for sample in named if labels.items() <= sample.labels.items()]

    def __call__(self, name, **labels):
        values = self.values(name, **labels)
        assert values, f"there is no {name} with {labels}"
        return sum(values)


def scrape(cluster):
    response = cluster.http("/metrics")
    assert response.status == 200, response.text
    return Scrape(response.text)
