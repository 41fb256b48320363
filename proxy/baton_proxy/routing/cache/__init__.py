"""What each engine is believed to have cached."""
