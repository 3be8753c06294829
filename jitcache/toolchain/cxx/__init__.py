"""Reading and editing C++ text. All of it is built on `lexer`, and none of it runs a compiler."""
