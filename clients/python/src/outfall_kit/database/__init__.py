"""Runs the kit's SQL on the application's own connections.

`adapter` defines what the kit needs from a connection, each `for_*` module provides that for one library, and
`libraries` picks the module. A `for_*` module is imported only when its library is in use.
"""
