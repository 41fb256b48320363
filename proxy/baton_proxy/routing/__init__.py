"""The interface for routing policies, and the policies that come with Baton."""
