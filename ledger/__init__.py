"""This package holds keys, contract bindings, transactions, the books and the auditor."""
