"""Connects a converted module to the runners of its passes, and to its scaling state."""
