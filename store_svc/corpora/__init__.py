"""The corpora that a store node owns. Unlike its blocks, they are never evicted.

They reach the rest of the store only through `CorpusStore.use_folder`.
"""
