"""Corpora: adding documents, and putting the right passages into a prompt.

No stage imports this package. It joins them at two hooks: the preprocessor calls `expand_prompt`,
and passages are encoded through dispatch's `PassageEncoder`, `Embedder` and `Reranker`.
"""
