"""Many clients, good and bad, against one server for a long time. See docs/testing.md."""
