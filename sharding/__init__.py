"""Meshes, specs, and the rules by which ops split. It knows only torch."""
