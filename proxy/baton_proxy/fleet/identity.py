"""Identifies the weights behind a model's name, so that no answer mixes two models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton_connector.wire.ticket import expect_weights
from baton_connector.wire.traits import Generation, Traits
from baton_proxy.fleet.report import Report

Cards = Mapping[str, Mapping[str, Any]]


@dataclass(slots=True)
class Model:
    """The weights and adapter that an engine served under a name at one moment."""

    traits: Traits | None
    path: object  # where it was loaded from, which is all that an engine without traits reports
    adapter_digest: str | None  # empty without an adapter, and None if it does not say
    adapter_path: object
    is_sure: bool = True  # false if the engine's weights may have changed before this was noted

    @property
    def generation(self) -> Generation | None:
        return self.traits.generation if self.traits else None

    def is_same(self, other: "Model") -> bool:
        if not (self.is_sure and other.is_sure) or self.adapter_digest != other.adapter_digest:
            return False
        if self.adapter_digest is None and self.adapter_path != other.adapter_path:
            return False
        if self.traits and other.traits:
            return self.traits is other.traits or self.traits.has_same_model(other.traits)
        return self.traits is other.traits and self.path == other.path

    def as_expectation(self) -> dict[str, Any]:
        """Return `kv_transfer_params` that pin a leg to these weights, in case of a reload."""
        if not (self.traits and self.traits.checks_weights) or self.adapter_digest is None:
            return {}
        return expect_weights(self.traits.fingerprint.get("weights", ""), self.adapter_digest)


class Identity:
    """The models that an engine last reported. They are kept while it is out, for its streams."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self.screens_embeds = False  # it takes a client's embeddings only if it was told to
        self._cards: Cards = {}
        self._noted: dict[str | None, Model] = {}  # handed out since the last report

    def model(self, name: str | None) -> Model:
        name = name if name in self._cards else None
        if (found := self._noted.get(name)) is None:
            found = self._noted[name] = self._read(name)
        return found

    def note_model_cards(self, cards: Cards) -> None:
        self._cards = cards
        if self.report is None:  # otherwise the next report confirms them
            self.note_report(None)

    def note_report(self, report: Report | None) -> None:
        self.report, self.screens_embeds = report, False
        if report is not None:
            traits = report.traits
            self.screens_embeds = traits.screens_embeds if traits else not report.connectors
        for name, model in self._noted.items():
            model.is_sure = model.is_same(self._read(name))
        self._noted.clear()

    def _read(self, name: str | None) -> Model:
        card = self._cards.get(name or next(iter(self._cards), ""), {})
        traits, adapters = (self.report.traits, self.report.adapters) if self.report else (None, {})
        if not (parent := card.get("parent")):
            return Model(traits, card.get("root"), "", None)
        path = self._cards.get(str(parent), {}).get("root")
        return Model(traits, path, adapters.get(name or ""), card.get("root"))
