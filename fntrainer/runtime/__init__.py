"""What runs a program: processes, process groups, communicators and the executor."""
