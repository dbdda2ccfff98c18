"""What an engine can do without. Each is an `Extension`, and none imports another."""
