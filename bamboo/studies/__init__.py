"""Experiments of many runs. A study is a table of arms, which it launches and then reports."""
