"""Java's object serialization stream, as data. No class that a stream names is ever looked up or run.

`scan` indexes a stream without building objects, `values` decodes the few that are asked for, `compose`
writes new ones, and `splice` copies a stream with changes and fresh handles.
"""
