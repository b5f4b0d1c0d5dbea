"""What every pass needs to read and write fx graphs."""
