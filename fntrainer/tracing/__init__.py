"""From a Python function to one functional graph."""
