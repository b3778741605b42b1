"""Which tokens a grammar allows next, worked out by llguidance in processes of their own.

A `Matcher` (matchers.py) lives in a router or a decode worker. It talks over a socket (wire.py) to
a matcher process, which the fork server (fork_server.py) made and the watchdog may kill.
"""
