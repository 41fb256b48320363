"""Living on one event loop, which every stream shares."""
