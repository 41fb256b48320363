from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """One reading of a `/metrics` page."""

    def __init__(self, text):
        self._samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def __call__(self, name, **labels):
        """The sum of the series with these labels. A name that the page lacks is an error."""
        named = [sample for sample in self._samples if sample.name == name]
        assert named, f"no metric {name}"
        return sum(s.value for s in named if labels.items() <= s.labels.items())
