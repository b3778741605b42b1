"""Internal: the store service, which keeps blocks of KV in memory and on disk, and corpora.

The event loop owns every structure here. Other threads only read and write files.
"""
