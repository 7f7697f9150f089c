"""Deciding what to compute next. Values in, values out: no sockets, threads or clocks."""
