"""A machine runs programs. Any that gives the reference's bits may stand for any other."""
