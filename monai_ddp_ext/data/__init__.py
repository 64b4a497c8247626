"""A dataset's cases, and dividing them among workers."""
