"""Graph transforms for `fntrainer.jit`."""
