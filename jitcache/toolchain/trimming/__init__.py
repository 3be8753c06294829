"""Leaving out of preprocessed text the declarations that the user's code, or one of its kernels, cannot reach.

Name lookup finds a declaration only by its name. So if every declaration of each name in the kept text is kept too,
each lookup in that text has the result that it has in the whole. `split` cuts a header into chunks, `names` says which
names lead to each, `indexing` puts both in an `index`, and `reach` follows the names.
"""
