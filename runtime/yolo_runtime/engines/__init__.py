"""One engine per provider, and choosing among them. Each is imported only when chosen."""
