"""A node's books hold what the chain has shown, and what the node has signed or been given."""

from ledger.books.books import Books
from ledger.books.database import BooksError, Schema
from ledger.books.follower import Position
from ledger.books.tables import PaymentKind, PaymentRow

__all__ = ["Books", "BooksError", "PaymentKind", "PaymentRow", "Position", "Schema"]
