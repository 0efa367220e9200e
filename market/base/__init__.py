"""The records, blobs, errors and amounts that all other code is written with."""
