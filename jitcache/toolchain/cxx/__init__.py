"""Reading and rewriting C++ text. Everything here is built on `lexer`, and runs no compiler."""
