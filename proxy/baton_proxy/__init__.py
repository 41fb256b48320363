"""The OpenAI-compatible proxy in front of the two pools. `app.py` wires its parts."""
