"""A read-only page and JSON API over the books, the listings and this home's jobs."""
