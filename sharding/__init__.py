"""Meshes, specs and the partitioner."""
