"""What transforms take and return."""
