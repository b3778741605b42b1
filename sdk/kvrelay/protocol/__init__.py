"""The layer below the clients, which kvrelay's own servers and command line use too.

It is in the SDK because the SDK can be installed alone. It is not public: applications import
only what `kvrelay` itself exports, and anything here may change in any release.
"""
