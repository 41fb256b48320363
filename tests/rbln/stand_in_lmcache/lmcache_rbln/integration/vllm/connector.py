class RBLNLMCacheConnectorV1:
    """Only its name and place are known: the vendor's registry imports it from here."""
