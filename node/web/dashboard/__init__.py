"""The dashboard is a read-only page and API over the books, the listings and the home's jobs."""
