from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """One reading of a `/metrics` page."""

    def __init__(self, text):
        self._lines = text.split("\n")

    def __call__(self, name, **labels):
        """The sum of the series with these labels. A name that the page lacks is an error."""
        text = "\n".join(line for line in self._lines if line.startswith(name))  # parsing is slow
        families = text_string_to_metric_families(text)
        named = [sample for family in families for sample in family.samples if sample.name == name]
        assert named, f"no metric {name}"
        return sum(s.value for s in named if labels.items() <= s.labels.items())
