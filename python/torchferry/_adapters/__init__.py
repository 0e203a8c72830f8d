"""One module per library, which alone names that library's internals."""
