"""The cluster's side: the supervisor, and the Secrets that hold password hashes."""
